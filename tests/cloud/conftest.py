"""Servers on loopback. Every test in this folder has the marker `cloud`."""

import sys
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE))  # So that tests can import it too.
import loopback  # noqa: E402


def pytest_ignore_collect(collection_path, config):
    """Leave these files unread unless the tests were asked for, since their imports may fail."""
    return None if config.option.markexpr.startswith("cloud") else True


def pytest_itemcollected(item):
    item.add_marker("cloud")


@pytest.fixture(scope="session")
def s3_server():
    """The URL of the S3 server itself, past the proxy."""
    with loopback.s3_server() as url:
        yield url


@pytest.fixture(scope="session", autouse=True)
def s3_proxy(s3_server):
    """The one proxy, which the environment points every client at, whichever test runs first."""
    with loopback.Proxy(s3_server) as proxy, pytest.MonkeyPatch.context() as patch:
        for name, value in loopback.environment(proxy.url).items():
            patch.setenv(name, value)
        yield proxy


@pytest.fixture
def proxy(s3_proxy):
    """The `loopback.Proxy` in front of the S3 server, with no requests, faults or delay yet."""
    s3_proxy.reset()
    yield s3_proxy
    s3_proxy.reset()


@pytest.fixture
def short_pauses(monkeypatch):
    """Have this process try again at once after a passing fault."""
    monkeypatch.setattr("bagfile.cloud.client.scheduler.FIRST_PAUSE", 0.001)


@pytest.fixture
def spools(tmp_path, monkeypatch):
    """The temporary folder of this test and of its children."""
    folder = tmp_path / "spools"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def bucket(s3_server, proxy):
    """The URL of a new, empty bucket, as `s3://name`. Requests for it go through `proxy`."""
    return f"s3://{loopback.make_bucket(s3_server)}"


@pytest.fixture(scope="session")
def s3(s3_server, s3_proxy):
    """An s3fs file system that goes past the proxy: to set objects up, and as an oracle."""
    import s3fs

    return s3fs.S3FileSystem(endpoint_url=s3_server, use_listings_cache=False)


@pytest.fixture(scope="session")
def ray_settings(s3_proxy, tmp_path_factory):
    """The variables that keep Ray on loopback, in this process and its children."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in loopback.ray_environment(tmp_path_factory.mktemp("home")).items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def ray(ray_settings):
    """The module `ray`, with an instance of its own running on 127.0.0.1."""
    import ray

    # A socket's path must be short, which those of `tmp_path` are not.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ray.init(
            address="local",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},  # With one, Ray would ask Google's metadata server about it.
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=200 << 20,
            _temp_dir=folder,
        )
        try:
            ray.data.DataContext.get_current().enable_progress_bars = False
            yield ray
        finally:
            ray.shutdown()
