import re
import subprocess
import sys

import pytest


def test_a_pretrained_model_pairs_the_sentences_with_no_fallback(root):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "config.json")
    except OSError as error:
        pytest.skip(f"The model cannot be downloaded: {error}")
    command = [sys.executable, root / "examples" / "embed.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search(r"Shares fell.\n  nearest \S+ The stock market", result.stdout)
    assert float(re.search(r"from a loop: (\S+)", result.stdout)[1]) < 1e-5
    assert "Every op ran batched." in result.stdout
