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
# Installing and type checking use one core, so each stage's two lists of sessions run side by side.
# The first stage makes the environment that both lists of the second use.
CHECK = [("package", "lint types docs workflows"), ("tests peers cloud cuda", "wheels")]


def side_by_side(shown, later):
    """Run two commands at once, and print the second's output after the first's."""
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(later, stdout=log, stderr=subprocess.STDOUT) as second:
            failed = subprocess.call(shown)
        log.seek(0)
        shutil.copyfileobj(log, sys.stdout.buffer)
        sys.stdout.flush()
    return failed or second.returncode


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
    stages = [[[*nox, "-s", *names.split(), *rest] for names in stage] for stage in CHECK]
    passed = ROOT / ".nox" / "passed.txt"  # See tests/once.py.
    passed.write_text("")
    os.environ["PASSED_TESTS"] = str(passed)
    sys.exit(max(abs(side_by_side(*stage)) for stage in stages))


if __name__ == "__main__":
    main()
