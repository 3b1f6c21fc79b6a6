"""Run the demo, all checks or any nox session, with nothing installed but Python 3.11 or later.

python run.py demo [FOLDER]    train a small model on your text, or on Python's own source
python run.py check            lint, types and all tests
python run.py SESSION [ARGS]   one session of noxfile.py
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
NOX_ENV = ROOT / ".nox" / "nox"


def main():
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("This project needs Python 3.11 or later, but this is " + sys.version.split()[0])
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    python = NOX_ENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists() or subprocess.call([python, "-c", "import pip"]):
        venv.create(NOX_ENV, clear=True, with_pip=True, symlinks=os.name != "nt")
    install = [python, "-m", "pip", "install", "-q", "-c", ROOT / "constraints.txt", "nox"]
    session = [] if sys.argv[1] == "check" else ["-s", sys.argv[1]]
    nox = [python, "-m", "nox", "-f", ROOT / "noxfile.py", *session, "--", *sys.argv[2:]]
    sys.exit(subprocess.call(install) or subprocess.call(nox))


if __name__ == "__main__":
    main()
