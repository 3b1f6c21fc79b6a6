"""The servers of bagfile's cloud tests, and Ray on loopback."""

import sys
import tempfile
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).resolve().parents[2] / "packages/bagfile/tests/cloud"))
import loopback
from store_fixtures import *  # noqa: F403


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
