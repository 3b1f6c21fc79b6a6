"""Install as a user would, outside the checkout. The `wheels` session fills dist/ first."""

import os
import shutil
import subprocess
import venv
import zipfile

import pytest

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]

DISTRIBUTIONS = ["bagfile", "granular-core", "granular-codecs", "torch-matchbox"]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    yield folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    shutil.rmtree(folder)


@pytest.fixture
def install(environment, root, tmp_path):
    """Install into an environment that keeps only its copy of torch and the like."""

    def pip(*args):
        subprocess.run([environment, "-m", "pip", "-q", *args], check=True, cwd=tmp_path)

    yield lambda *args: pip("install", "--no-compile", "-c", root / "constraints.txt", *args)
    pip("uninstall", "-y", *DISTRIBUTIONS)


@pytest.fixture
def check(environment, root, run_page, tmp_path):
    def check():
        assert "resume from {'step': " in run_page(root / "README.md", environment)
        script = "import granular; print(granular.__file__, 'jpg' in granular.decoders)"
        found = subprocess.check_output([environment, "-c", script], cwd=tmp_path, text=True)
        assert found.startswith(str(environment.parents[1])) and found.endswith(" True\n")

    return check


def test_from_wheels(root, install, check):
    wheels = sorted(root.glob("dist/*.whl"))
    assert len(wheels) == len(DISTRIBUTIONS)
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            assert {"py.typed", "LICENSE"} <= {name.split("/")[-1] for name in archive.namelist()}
    install(*wheels)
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
