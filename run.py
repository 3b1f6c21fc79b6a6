"""Run the demo, all checks or any nox session, with nothing installed but Python 3.11 or later.

python run.py demo [FOLDER]    train a small model on your text, or on Python's own source
python run.py check            lint, types and all tests
python run.py SESSION [ARGS]   one session of noxfile.py
"""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
NOX_ENV = ROOT / ".nox" / "nox"
TOGETHER = ["lint", "types", "tests", "peers", "cloud", "wheels", "workflows", "cuda"]


def main():
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("This project needs Python 3.11 or later, but this is " + sys.version.split()[0])
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    python = NOX_ENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists() or subprocess.call([python, "-c", "import pip"]):
        venv.create(NOX_ENV, clear=True, with_pip=True, symlinks=os.name != "nt")
    install = [python, "-m", "pip", "install", "-q", "-c", ROOT / "constraints.txt", "nox"]
    nox = [python, "-m", "nox", "-f", ROOT / "noxfile.py"]
    rest = ["--", *sys.argv[2:]]
    if failed := subprocess.call(install):
        sys.exit(failed)
    if sys.argv[1] != "check":
        sys.exit(subprocess.call([*nox, "-s", sys.argv[1], *rest]))
    # Installing and type checking use one core, so the packages' own sessions run beside the rest.
    with tempfile.TemporaryFile() as log:
        alone = [*nox, "-s", "package", *rest]
        with subprocess.Popen(alone, stdout=log, stderr=subprocess.STDOUT) as packages:
            failed = subprocess.call([*nox, "-s", *TOGETHER, *rest])
        log.seek(0)
        shutil.copyfileobj(log, sys.stdout.buffer)
    sys.exit(failed or packages.returncode)


if __name__ == "__main__":
    main()
