"""Profiles, variables and certificates are used as AWS's own tools use them."""

import functools
import http.server
import json
import re
import ssl
import subprocess
import threading

import loopback
import pytest
from upath import UPath

from bagfile import StoreError, as_path
from bagfile.cloud.client.store import Store
from bagfile.cloud.path import StorePath
from bagfile.cloud.storage import CloudStorage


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
