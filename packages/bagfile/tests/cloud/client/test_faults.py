"""Passing faults are retried, and the others become clear errors."""

import functools
import http.server
import threading
import traceback

import loopback
import pytest
from upath import UPath

from bagfile import StoreError, as_path
from bagfile.cloud.client.scheduler import gather
from bagfile.cloud.path import StorePath


@pytest.mark.parametrize(
    ("fault", "kind", "text", "count"),
    [
        ("error", StoreError, "500 InternalError, on the last of 2 attempts", 2),
        ("throttle", StoreError, "503 SlowDown", 2),
        ("cut", StoreError, "was cut", 2),
        ("short", StoreError, "was cut", 2),
        ("forbid", PermissionError, "403 AccessDenied", 1),
        ("whole", StoreError, "ignores requests for ranges", 1),
    ],
)
@pytest.mark.parametrize("form", ["environment", "options", "user", "web"])
def test_errors_are_clear_and_hold_no_credentials(
    bucket, proxy, s3, monkeypatch, fault, kind, text, count, form
):
    s3.pipe_file(f"{bucket}/x", b"0123456789", ACL="public-read")
    monkeypatch.setenv("GRANULAR_ATTEMPTS", "2")
    name, host = bucket.removeprefix("s3://"), proxy.url.removeprefix("http://")
    path = as_path(
        {
            "environment": f"{bucket}/x",
            "options": UPath(f"{bucket}/x", key="dummy-id", secret="dummy-secret"),
            "user": f"s3://dummy-id:dummy%2Fsecret@{name}/x",
            "web": f"http://dummy:dummy@{host}/{name}/x?Signature=dummy",
        }[form]
    )
    assert isinstance(path, StorePath)
    proxy.fault = lambda _: fault
    with pytest.raises(kind, match=f"{name}/x: .*{text}") as caught:
        path.read_range(2, 6)
    assert len(proxy.requests) == count
    assert "dummy" not in "".join([*traceback.format_exception(caught.value), repr(path)])
    assert caught.value.__context__ is None
    sent = proxy.requests[0]
    assert {"environment": "dummy-key-id", "web": "Basic "}.get(form, "dummy-id") in str(sent)
    assert ("x-amz-security-token" in sent.headers) == (form == "environment")
    assert sent.query == ("Signature=dummy" if form == "web" else "")


def test_a_silent_server_is_asked_again(bucket, proxy, s3, monkeypatch):
    s3.pipe_file(f"{bucket}/x", b"late")
    monkeypatch.setenv("GRANULAR_TIMEOUT_SECONDS", "1")
    proxy.fault = lambda _: None if proxy.requests else "stall"
    assert as_path(f"{bucket}/x").read_bytes() == b"late"


def test_an_outage_ends_a_large_batch_early(s3_server, proxy, monkeypatch):
    monkeypatch.setenv("GRANULAR_ATTEMPTS", "2")
    # A proxy of its own, since some requests arrive after the error.
    with loopback.Proxy(s3_server, 0.1, lambda _: "throttle") as failing:
        with pytest.raises(StoreError, match="503"):
            gather([functools.partial(as_path(f"{failing.url}/x").try_range, 0, 1, None)] * 5000)
        assert len(failing.requests) < 2000


@pytest.mark.parametrize("name", ["TokenRequests", "status: 500", "NotPartial"])
def test_a_key_is_not_taken_for_a_fault(bucket, proxy, name):
    assert not as_path(f"{bucket}/{name}").is_file()
    proxy.fault = lambda _: None if proxy.requests[1:] else "cut"
    assert not as_path(f"{bucket}/{name}").is_file()


def test_a_bucket_in_another_region_is_found(proxy):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(
                200 if "/eu-west-3/" in self.headers.get("Authorization", "") else 301
            )
            self.send_header("x-amz-bucket-region", "eu-west-3")
            self.send_header("Content-Length", "7")
            self.send_header("Last-Modified", self.date_time_string())
            self.send_header("ETag", '"1"')
            self.end_headers()

    with http.server.HTTPServer((loopback.HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        path = UPath("s3://far/x", endpoint_url=f"http://{loopback.HOST}:{server.server_port}")
        assert as_path(path).version().size == 7
        server.shutdown()
