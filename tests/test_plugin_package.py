import os
import subprocess
import sys

PYPROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "granular-fraction"
version = "1"
entry-points.granular.fraction = "granular_fraction"
"""

PLUGIN = """
from fractions import Fraction

import granular


@granular.hookimpl
def granular_codecs():
    encode, decode = lambda x: str(x).encode(), lambda data: Fraction(data.decode())
    return [granular.Codec("fraction", encode=encode, decode=decode)]
"""

PROGRAM = """
import os
from fractions import Fraction

import granular

with granular.DatasetWriter("data", {"x": "fraction"}) as writer:
    for n in range(1, 5):
        writer.append({"x": Fraction(1, n)})
source = granular.sources.Transform(
    granular.open("data"), lambda x: {"twice": str(2 * x["x"]), "pid": os.getpid()}
)
with granular.Loader(source, 4, workers=2) as loader:
    batch = next(loader)
print(*batch["twice"], os.getpid() in batch["pid"])
"""


def test_an_installed_codec_is_found_and_works_in_workers(tmp_path):
    (tmp_path / "plugin").mkdir()
    (tmp_path / "plugin" / "pyproject.toml").write_text(PYPROJECT)
    (tmp_path / "plugin" / "granular_fraction.py").write_text(PLUGIN)
    run = {"cwd": tmp_path, "capture_output": True, "text": True}
    run["env"] = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}

    before = subprocess.run([sys.executable, "-c", PROGRAM], **run)
    assert "No codec is installed for the type 'fraction'" in before.stderr

    install = ["install", "--no-index", "--no-build-isolation", "--target=site", "./plugin"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, **run)
    after = subprocess.run([sys.executable, "-c", PROGRAM], **run)
    assert after.stdout.split() == ["2", "1", "2/3", "1/2", "False"], after.stderr
