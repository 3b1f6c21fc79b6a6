import os
import subprocess
import sys

PROGRAM = """
import ipaddress
import os

import granular

with granular.DatasetWriter("data", {"x": "ip"}) as writer:
    for text in "127.0.0.1", "::1":
        writer.append({"x": ipaddress.ip_address(text)})
source = granular.sources.Transform(
    granular.open("data"), lambda x: {"next": str(x["x"] + 1), "pid": os.getpid()}
)
with granular.Loader(source, 2, workers=2) as loader:
    batch = next(loader)
print(*batch["next"], os.getpid() in batch["pid"])
"""


def test_the_manuals_plugin_is_found_and_works_in_workers(blocks, tmp_path):
    (project,) = blocks("docs/reference/plugins.md", "toml")
    (module,) = [
        code
        for code in blocks("docs/reference/plugins.md", "python")
        if "def granular_codecs" in code
    ]
    (tmp_path / "plugin").mkdir()
    (tmp_path / "plugin" / "pyproject.toml").write_text(project)
    (tmp_path / "plugin" / "granular_ip.py").write_text(module)
    run = {"cwd": tmp_path, "capture_output": True, "text": True}
    run["env"] = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}

    before = subprocess.run([sys.executable, "-c", PROGRAM], **run)
    assert "No codec is installed for the type 'ip'" in before.stderr

    install = ["install", "--no-index", "--no-build-isolation", "--target=site", "./plugin"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, **run)
    after = subprocess.run([sys.executable, "-c", PROGRAM], **run)
    assert after.stdout.split() == ["127.0.0.2", "::2", "False"], after.stderr
