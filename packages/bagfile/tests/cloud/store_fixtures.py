"""Servers on loopback, as fixtures and hooks for the `conftest.py` of each folder of cloud tests.

Every test in such a folder gets the marker `cloud`.
"""

import contextlib
import functools
import tempfile

import loopback
import pytest


def pytest_ignore_collect(collection_path, config):
    """Leave these files unread unless the tests were asked for, since their imports may fail."""
    return None if config.option.markexpr.startswith("cloud") else True


def pytest_itemcollected(item):
    item.add_marker("cloud")


@functools.cache
def _servers(config):
    """Start them once, however many folders ask, since all clients read one environment."""
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    server = stack.enter_context(loopback.s3_server())
    proxy = stack.enter_context(loopback.Proxy(server))
    patch = stack.enter_context(pytest.MonkeyPatch.context())
    for name, value in loopback.environment(proxy.url).items():
        patch.setenv(name, value)
    return server, proxy


@pytest.fixture(scope="session")
def s3_server(pytestconfig):
    """The URL of the S3 server itself, past the proxy."""
    return _servers(pytestconfig)[0]


@pytest.fixture(scope="session", autouse=True)
def s3_proxy(pytestconfig):
    """The one proxy, which the environment points every client at, whichever test runs first."""
    return _servers(pytestconfig)[1]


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
