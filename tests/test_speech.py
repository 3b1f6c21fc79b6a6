"""Folders of unlike sounds, from the import to a batch and to the worked example."""

import re
import subprocess
import sys

import numpy as np
import pytest
import soundfile

import granular

TONE = np.sin(np.arange(9000) / 9) / 2
STEREO = np.stack([TONE, -TONE / 3], 1)


@pytest.mark.parametrize(
    ("subtypes", "dtype"),
    [
        ({"wav": "PCM_16", "flac": "PCM_24"}, "int32"),
        ({"wav": "PCM_16", "mp3": None}, "float32"),
        ({"wav": "PCM_U8", "flac": "PCM_24", "ogg": "VORBIS"}, "float32"),
        ({"wav": "PCM_32", "mp3": None}, "float64"),
    ],
)
def test_a_mixed_folder_loads_and_loses_nothing(subtypes, dtype, tmp_path):
    (tmp_path / "in").mkdir()
    paths = [tmp_path / "in" / f"{i}.{extension}" for i, extension in enumerate(subtypes)]
    for i, (path, subtype) in enumerate(zip(paths, subtypes.values(), strict=True)):
        soundfile.write(path, STEREO[99:] if i else TONE, 8000 << i, subtype)
    granular.tools.import_data(tmp_path / "in", tmp_path / "out", workers=0)
    batch = next(granular.Loader(granular.open(tmp_path / "out"), 4, ragged=["audio/samples"]))
    assert batch["audio"]["rate"].tolist() == [8000 << i for i in range(len(paths))]
    for path, samples in zip(paths, batch["audio"]["samples"], strict=True):
        own = granular.decoders["audio"](path.read_bytes())["samples"]
        assert samples.dtype == dtype and samples.shape == (len(own), 2)
        assert (at_full_scale(samples) == at_full_scale(own).reshape(len(own), -1)).all()


def at_full_scale(samples):
    return samples / -np.iinfo(samples.dtype).min if samples.dtype.kind == "i" else samples


@pytest.mark.timeout(600)  # The first run downloads 380 MB.
def test_a_pretrained_model_is_fine_tuned_within_the_budget(root, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("facebook/wav2vec2-base-960h", "config.json")
    except OSError as error:
        pytest.skip(f"The model cannot be downloaded: {error}")
    chapter = tmp_path / "19" / "198"
    chapter.mkdir(parents=True)
    for i, length in enumerate([2000, 2400, 2800, 3000, 3200, 9000]):
        soundfile.write(chapter / f"19-198-{i}.{'flac' if i % 2 else 'mp3'}", STEREO[:length], 8000)
    (chapter / "19-198.trans.txt").write_text("".join(f"19-198-{i} Oh, no!\n" for i in range(6)))
    script = root / "examples" / "speech.py"
    command = [sys.executable, script, tmp_path, "--seconds=0.8", "--steps=2"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "5 of 6 recordings fit" in result.stdout
    steps = re.findall(r"(\d+) recordings, (\S+) s", result.stdout)
    assert len(steps) == 2 and all(count == "2" and float(s) <= 0.8 for count, s in steps)
    before, after = re.search(r"(\S+) before, (\S+) after", result.stdout).groups()
    assert float(after) < float(before)
