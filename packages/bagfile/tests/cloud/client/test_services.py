"""What S3 and GCS do and moto does not, imitated on loopback."""

import contextlib
import http.server
import json
import sys
import threading
import time
import traceback

import loopback
import pytest

from bagfile import StoreError, as_path

pytestmark = pytest.mark.usefixtures("short_pauses")


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """A function that starts a store, whose `answer(request)` gives status, headers and body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with contextlib.suppress(OSError):
                left, self.body = int(self.headers.get("Content-Length", 0)), b""
                while left and (part := self.rfile.read(min(left, 1 << 18))):
                    left, self.body = left - len(part), self.body + part
                    time.sleep(self.server.pause)
                status, headers, body = self.server.answer(self)
                self.send_response(status)
                usual = {"ETag": '"1"', "Last-Modified": self.date_time_string()}
                for item in (usual | {"Content-Length": len(body)} | headers).items():
                    self.send_header(*item)
                self.end_headers()
                for at in range(0, len(body) * (self.command != "HEAD"), 1 << 18):
                    self.wfile.write(body[at : at + (1 << 18)])
                    time.sleep(self.server.pause)

        do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    def start(answer, pause=0):
        server.answer, server.pause = answer, pause
        url = f"http://{loopback.HOST}:{server.server_port}"
        variables = {"GOOGLE_BASE_URL": url, "CLOUDSDK_CONFIG": str(tmp_path)}
        for item in (loopback.environment(url) | variables).items():
            monkeypatch.setenv(*item)
        return url

    with http.server.ThreadingHTTPServer((loopback.HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield start
        server.shutdown()


def error(code):
    return f"<Error><Code>{code}</Code></Error>".encode()


LATE_ERRORS = [error("InternalError"), error("SlowDown"), error("ServiceUnavailable"), b" "]


@pytest.mark.parametrize("body", LATE_ERRORS)
@pytest.mark.parametrize("failures", [2, 100])
def test_a_copy_that_fails_after_a_200(serve, body, failures):
    copies = []

    def answer(request):
        copies.extend([request] * (request.command == "PUT"))
        if len(copies) > failures:
            return 200, {}, b"copy"
        return (200, {}, body) if request.command == "PUT" else (404, {}, b"")

    serve(answer)
    with (
        pytest.raises(StoreError, match="Cannot copy") if failures > 2 else contextlib.nullcontext()
    ):
        as_path("s3://bucket/a").copy_to(as_path("s3://bucket/b"), 4)
    assert len(copies) == min(failures + 1, 10)


@pytest.mark.parametrize("body", LATE_ERRORS)
def test_parts_that_are_not_joined_after_a_200(serve, monkeypatch, body):
    joined = b"<CompleteMultipartUploadResult><ETag>1</ETag></CompleteMultipartUploadResult>"
    bodies = [joined, *[body] * (2 if b"Internal" in body or b"Slow" in body else 1)]

    def answer(request):
        if request.command == "POST" and "uploadId" in request.path:
            return 200, {}, bodies.pop()
        return 200, {}, b"<Result><UploadId>1</UploadId></Result>"

    serve(answer)
    monkeypatch.setenv("GRANULAR_ATTEMPTS", "2")
    as_path("s3://bucket/a").put(bytes(17 << 20))
    assert not bodies


def test_a_transfer_may_outlast_the_timeout_while_it_moves(serve, monkeypatch):
    data, received = bytes(4 << 20), []
    serve(lambda r: received.append(r.body) or (200, {}, data * (r.command == "GET")), pause=0.1)
    monkeypatch.setenv("GRANULAR_TIMEOUT_SECONDS", "1")
    monkeypatch.setenv("GRANULAR_ATTEMPTS", "1")
    as_path("s3://bucket/a").put(data, exclusive=True)
    assert as_path("s3://bucket/a").read_bytes() == data == received[0]


def test_an_upload_gets_more_time_after_each_timeout_but_not_forever(serve, monkeypatch):
    serve(lambda request: time.sleep(1.4) or (200, {}, b""))
    monkeypatch.setattr("bagfile.cloud.client.store._FIRST_PATIENCE", 1)
    monkeypatch.setenv("GRANULAR_TIMEOUT_SECONDS", "1")
    monkeypatch.setenv("GRANULAR_ATTEMPTS", "3")
    as_path("s3://bucket/a").put(bytes(1 << 20))
    monkeypatch.setenv("GRANULAR_ATTEMPTS", "2")
    with pytest.raises(StoreError, match="did not answer in time"):
        as_path("s3://bucket/a").put(b"small")


@pytest.mark.parametrize("code", ["IllegalLocationConstraintException", "InvalidToken"])
@pytest.mark.parametrize("action", ["version", "read_bytes", "unlink"])
def test_a_bucket_in_an_opt_in_region_is_found(serve, code, action):
    def answer(request):
        if "/me-south-1/" in request.headers.get("Authorization", ""):
            return 200, {}, b"<DeleteResult><Deleted><Key>a</Key></Deleted></DeleteResult>"
        return 400, {"x-amz-bucket-region": "me-south-1"}, error(code)

    serve(answer)
    getattr(path := as_path("s3://bucket/a"), action)()
    assert path.store.options["region"] == "me-south-1"


def test_a_400_in_the_right_region_is_not_repeated(serve):
    serve(lambda request: (400, {"x-amz-bucket-region": "us-east-1"}, b""))
    with pytest.raises(StoreError, match=r"answered 400\.$"):
        as_path("s3://bucket/a").version()


@pytest.fixture
def login(serve, tmp_path):
    """A function that writes gcloud's login, of a type that the store and its token server take."""

    def answer(request):
        if request.path == "/token":
            if b"dummy-proof" not in request.body:
                return 400, {}, b'{"error": "invalid_grant dummy"}'
            return 200, {}, b'{"access_token": "granted", "expires_in": 3600}'
        return 200, {}, request.headers.get("Authorization", "unsigned").encode()

    def write(kind, proof="dummy-proof"):
        (tmp_path / "proof").write_text(proof)
        content = {
            "type": kind,
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{url}/token",
            "credential_source": {"file": str(tmp_path / "proof")},
        }
        if kind == "external_account_authorized_user":
            content |= {"refresh_token": proof, "client_id": "a", "client_secret": "b"}
        (file := tmp_path / "application_default_credentials.json").write_text(json.dumps(content))
        return file

    url = serve(answer)
    return write


@pytest.mark.parametrize("kind", ["external_account", "external_account_authorized_user"])
@pytest.mark.parametrize("named", [False, True])
def test_federated_google_credentials_work(login, monkeypatch, kind, named):
    file = login(kind)
    if named:
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file.rename(file.parent / "x")))
    assert as_path("gs://bucket/a").read_bytes() == b"Bearer granted"
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    assert as_path("gs://bucket/a").read_bytes() == b"unsigned"


@pytest.mark.parametrize(
    ("flaw", "kind", "text"),
    [
        ("library", ImportError, "external_account.*pip install 'google-auth"),
        ("type", ValueError, "of the type novel"),
        ("content", ValueError, "credentials.json has no Google credentials"),
        ("proof", PermissionError, "credentials"),
    ],
)
def test_google_credentials_that_cannot_be_used_are_named(login, monkeypatch, flaw, kind, text):
    file = login("novel" if flaw == "type" else "external_account", "dummy-expired")
    if flaw == "library":
        monkeypatch.setitem(sys.modules, "google.auth", None)
    elif flaw == "content":
        file.write_text("dummy")
    with pytest.raises(kind, match=text) as raised:
        as_path("gs://bucket/a").read_bytes()
    assert "dummy" not in "".join(traceback.format_exception(raised.value))
