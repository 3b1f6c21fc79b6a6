"""Install as a user would, outside the checkout. The `wheels` session fills dist/ first."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]

DISTRIBUTIONS = ["bagfile", "granular-core", "granular-codecs", "torch-matchbox"]
# For each package in turn, a use of each of its extras, and what the error must say to install.
EXTRAS = {
    "bagfile": {
        "bagfile.BagWriter('a.bagz')": "zstandard",
        "bagfile.BagReader('http://127.0.0.1:9/a.bag')": "obstore",
    },
    "granular-core": {
        "granular.DatasetWriter('a', {'x': 'utf8+zstd'})": "zstandard",
        "granular.DatasetWriter('a', {'x': 'jpg'})": "granular-codecs",
        "granular.open('http://127.0.0.1:9/data')": "obstore",
        "granular.tools.import_data('group.zarr', 'a')": "zarr",
        "granular.ray.read('data')": "ray",
    },
    "granular-codecs": {
        "granular.DatasetWriter('a', {'x': 'mp4'})": "av",
        "granular.DatasetWriter('a', {'x': 'flac'})": "soundfile",
        "granular.DatasetWriter('a', {'x': 'zarr'})": "zarr",
    },
}


def make_environment(folder):
    venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    return folder / ("Scripts" if os.name == "nt" else "bin") / "python"


def pip(python, *args, cwd=None):
    subprocess.run([python, "-m", "pip", "-q", *args], check=True, cwd=cwd or python.parent)


@pytest.fixture(scope="module")
def pinned(root):
    return "install", "--no-compile", "-c", root / "constraints.txt"


@pytest.fixture(scope="module")
def wheels(root):
    found = {path.name.split("-")[0].replace("_", "-"): path for path in root.glob("dist/*.whl")}
    assert sorted(found) == sorted(DISTRIBUTIONS)
    return found


@pytest.fixture(scope="module")
def environment(tmp_path_factory, blocks, pinned, wheels):
    """An environment with torch, in which Matchbox has just worked with nothing else of ours."""
    folder = tmp_path_factory.mktemp("environment")
    python = make_environment(folder)
    pip(python, *pinned, wheels["torch-matchbox"])
    (code,) = blocks("packages/matchbox/README.md", "python")
    (folder / "alone.py").write_text(code, "utf-8")
    subprocess.run([python, "alone.py"], check=True, cwd=folder)
    yield python
    shutil.rmtree(folder)


@pytest.fixture
def install(environment, pinned):
    """Install into an environment that keeps only its copy of torch and the like."""
    pip(environment, "uninstall", "-y", *DISTRIBUTIONS)
    return lambda *args, cwd=None: pip(environment, *pinned, *args, cwd=cwd)


@pytest.fixture
def check(environment, root, run_page, tmp_path):
    def check():
        assert "resume from {'step': " in run_page(root / "README.md", environment)
        script = "import granular; print(granular.__file__, 'jpg' in granular.decoders)"
        found = subprocess.check_output([environment, "-c", script], cwd=tmp_path, text=True)
        assert found.startswith(str(environment.parents[1])) and found.endswith(" True\n")

    return check


def test_each_storage_package_works_alone_and_names_its_extras(wheels, pinned, blocks, tmp_path):
    python = make_environment(tmp_path / "environment")
    for name, uses in EXTRAS.items():
        pip(python, *pinned, wheels[name])
        (folder := tmp_path / name).mkdir()
        (folder / "group.zarr").mkdir()
        (folder / "group.zarr" / ".zgroup").write_text('{"zarr_format": 2}')
        run = functools.partial(subprocess.run, cwd=folder, capture_output=True, text=True)
        for code in blocks(f"packages/{name}/README.md", "python"):
            assert run([python, "-c", code]).stderr == ""
        for code, library in uses.items():
            failed = run(
                [python, "-c", f"import {'bagfile' if name == 'bagfile' else 'granular'}\n{code}"]
            )
            assert re.search(f"pip install .*{library}", failed.stderr.splitlines()[-1]), code
    info = run([python.with_name("granular"), "info", "--json", tmp_path / "granular-core/data"])
    assert json.loads(info.stdout)["length"] == 100


def test_from_wheels(wheels, install, check):
    for wheel in wheels.values():
        with zipfile.ZipFile(wheel) as archive:
            names = {name.split("/")[-1] for name in archive.namelist()}
        assert {"py.typed", "LICENSE"} <= names
        assert ("index.html" in names) == (wheel == wheels["granular-core"])  # The viewer's.
    install(*wheels.values())
    check()


def test_the_readmes_commands(root, commands, install, check):
    demo, test, installing = commands("README.md")
    assert " ".join(test) in (root / ".ci" / "run").read_text()  # Which is what runs this.
    quick = [sys.executable, *demo[1:], "--steps=2", "--rounds=1"]
    assert "gradients agree" in subprocess.check_output(quick, cwd=root, text=True)
    assert installing[:2] == ["pip", "install"] and commands("docs/tutorial.md") == [installing]
    install(*installing[2:], cwd=root)
    check()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_from_a_git_url(root, tmp_path, install, check):
    # A repository of the working tree, so that uncommitted changes are tested too.
    repository = tmp_path / "repository"
    shutil.copytree(root / "packages", repository / "packages")
    shutil.copy(root / ".gitignore", repository)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]:
        subprocess.run([*git, *command], cwd=repository, check=True, capture_output=True)
    names = [path.name for path in root.glob("packages/*/")]
    install(*(f"git+{repository.as_uri()}#subdirectory=packages/{name}" for name in names))
    check()
