"""The path of an object, against an S3 server and through faults."""

import functools
import http.server
import json
import multiprocessing
import os
import pickle
import re
import ssl
import subprocess
import threading
import traceback

import loopback
import pytest
from upath import UPath

from bagfile import BagReader, BagWriter, StoreError, as_path
from bagfile.cloud.client.scheduler import gather
from bagfile.cloud.client.store import Store
from bagfile.cloud.path import StorePath
from bagfile.cloud.storage import CloudStorage


@pytest.mark.parametrize("rate", [0, 0.3])
def test_objects_act_like_files(bucket, proxy, s3, tmp_path, rate):
    proxy.fault = loopback.at_random(rate)
    folder = pickle.loads(pickle.dumps(as_path(f"{bucket}/a b/")))
    assert (str(folder), folder.name, str(folder.parent)) == (f"{bucket}/a b", "a b", bucket)
    assert not folder.exists()
    (tmp_path / "local").write_bytes(b"local")
    odd = "é 100% #[x]+~"
    (folder / odd).put(b"0123456789")
    (folder / "sub/file").put(tmp_path / "local", exclusive=True)
    with (folder / "empty").open("wb"):
        pass
    assert s3.cat_file(f"{bucket}/a b/{odd}") == b"0123456789"
    assert [path.name for path in folder.glob("*")] == ["empty", "sub", odd]
    sizes = {name: version.size for name, version in folder.listing().items()}
    assert sizes == {"empty": 0, "sub/file": 5, odd: 10}
    assert folder.exists() and not folder.is_file()
    assert [(folder / odd).read_range(at, at + 4) for at in (2, 8, 20)] == [b"2345", b"89", b""]
    assert (folder / "empty").read_range(0, 4) == b""
    with (folder / odd).open("rb") as file:
        assert (file.seek(-3, os.SEEK_END), file.read(), file.tell()) == (7, b"789", 10)
    with pytest.raises(FileExistsError, match="sub/file"):
        (folder / "sub/file").put(b"other", exclusive=True)
    (folder / odd).unlink()
    with pytest.raises(FileNotFoundError, match="100%"):
        (folder / odd).read_bytes()


def test_large_uploads_go_in_parts(bucket, proxy, s3):
    data = os.urandom(1 << 20) * 17
    as_path(f"{bucket}/stream").put(data[at : at + 999_999] for at in range(0, len(data), 999_999))
    faults = {"PUT": ["error", "cut"], "POST": ["short", None, "lost"]}
    proxy.fault = lambda request: (faults.get(request.method) or [None]).pop(0)
    as_path(f"{bucket}/whole").put(data)
    assert s3.cat_file(f"{bucket}/stream") == s3.cat_file(f"{bucket}/whole") == data
    assert not any(faults.values())
    assert max(request.sent for request in proxy.requests) < len(data)


def test_a_failed_block_stores_nothing(bucket):
    path = as_path(f"{bucket}/x")
    with pytest.raises(ZeroDivisionError), path.open("wb") as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert not path.exists()


def test_creating_survives_a_lost_answer(bucket, proxy):
    proxy.fault = lambda _: None if proxy.requests else "lost"
    as_path(f"{bucket}/x").put(b"ours", exclusive=True)
    assert [request.status for request in proxy.requests] == [200, 412, 200]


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


@pytest.fixture
def profiles(proxy, monkeypatch, tmp_path):
    """A function that writes the file of profiles. The environment holds no keys or region."""
    for name in "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "REGION", "DEFAULT_REGION":
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return (tmp_path / "config").write_text


def test_a_profile_gives_the_credentials_and_the_region(bucket, proxy, profiles):
    profiles("[profile work]\naws_access_key_id=work\naws_secret_access_key=x\nregion=eu-west-3")
    assert not as_path(UPath(f"{bucket}/x", profile="work")).is_file()
    assert re.search(r"=work/\d+/eu-west-3/", proxy.requests[0].headers["authorization"])
    with pytest.raises(ValueError, match="ProfileNotFound"):
        as_path(UPath(f"{bucket}/x", profile="play")).is_file()


@pytest.mark.parametrize(
    "lines", ["endpoint_url={}", "services=own\n[services own]\ns3=\n  endpoint_url={}"]
)
def test_a_profile_gives_the_server(bucket, proxy, profiles, lines):
    # The store has no endpoint of its own, while obstore's variables name the session's proxy.
    with loopback.Proxy(proxy.url) as named:
        profiles(f"[default]\n{lines.format(named.url)}")
        assert not (StorePath(CloudStorage(Store(bucket, {}))) / "x").is_file()
        assert len(named.requests) == 1


def test_expired_credentials_are_named(bucket, profiles, tmp_path):
    keys = {"AccessKeyId": "a", "SecretAccessKey": "b", "Expiration": "2020-01-01T00:00:00Z"}
    (tmp_path / "keys").write_text(json.dumps(keys | {"Version": 1}))
    profiles(f"[default]\ncredential_process=cat {tmp_path / 'keys'}")
    with pytest.raises(PermissionError, match="expired"):
        as_path(f"{bucket}/x").is_file()


def test_untidy_variables(bucket, proxy, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tidy\n")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "")
    assert not as_path(f"{bucket}/x").is_file()
    assert "=tidy/" in proxy.requests[0].headers["authorization"]
    assert "x-amz-security-token" not in proxy.requests[0].headers
    with pytest.raises(ValueError, match="Check its storage options"):
        as_path(UPath(f"{bucket}/x", endpoint_url=f"{proxy.url}/a b")).is_file()


@pytest.mark.parametrize("variable", ["AWS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_tls_with_a_certificate_of_ones_own(proxy, monkeypatch, tmp_path, variable):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        f"-addext subjectAltName=IP:{loopback.HOST} -addext basicConstraints=CA:FALSE"
    )
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer((loopback.HOST, 0), handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"https://{loopback.HOST}:{server.server_port}"
        path = UPath("s3://bucket/x", endpoint_url=url)
        with pytest.raises(StoreError, match=r"not trusted.*SSL_CERT_FILE"):
            as_path(path).is_file()
        monkeypatch.setenv(variable, str(certificate))
        assert not as_path(path).is_file()
        server.shutdown()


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


def test_other_protocols_go_through_fsspec():
    with BagWriter("memory://folder/x.bag") as writer:
        writer.append(b"one")
    assert BagReader("memory://folder/x.bag")[:] == [b"one"]
    assert "dummy" not in str(as_path("ftp://me:dummy@127.0.0.1:1/x"))


@pytest.mark.parametrize(
    "url",
    ["s3://id:dummy/dummy@b/x", "s3://b/x?Signature=dummy", "http://me:dummy/x@127.0.0.1", "s3://"],
)
def test_a_malformed_url_is_not_quoted(url):
    with pytest.raises(ValueError, match="Expected a URL like") as caught:
        as_path(url)
    assert "dummy" not in str(caught.value)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_and_its_parent_both_go_on(bucket):
    path = as_path(f"{bucket}/x")
    path.put(b"parent")
    child = multiprocessing.get_context("fork").Process(
        target=lambda: path.put(path.read_bytes() + b", child"), daemon=True
    )
    child.start()
    child.join(60)
    assert (child.exitcode, path.read_bytes()) == (0, b"parent, child")
