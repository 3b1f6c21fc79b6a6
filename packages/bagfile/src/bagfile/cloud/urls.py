"""Turn URLs, and other libraries' paths, into our own. No error here quotes what it was given."""

import base64
import importlib
import importlib.util
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from bagfile.cloud.client.clients import library
from bagfile.cloud.client.store import Store
from bagfile.cloud.path import StorePath
from bagfile.cloud.storage import CloudStorage

_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "http": "http", "https": "https"}
# From the names of s3fs's options to obstore's.
_S3_OPTIONS = {
    "key": "access_key_id",
    "aws_access_key_id": "access_key_id",
    "secret": "secret_access_key",
    "aws_secret_access_key": "secret_access_key",
    "token": "session_token",
    "aws_session_token": "session_token",
    "anon": "skip_signature",
    "endpoint_url": "endpoint",
    "region_name": "region",
    "requester_pays": "request_payer",
    "profile": "profile",
}
# These tune fsspec itself, or choose the project to bill for new buckets.
_IGNORED = re.compile(r".*(cache|cache_type|block_size)|listings_expiry_time|project")
_ENDPOINTS = {
    "s3": ("endpoint", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("base_url", "GOOGLE_BASE_URL", "STORAGE_EMULATOR_HOST"),
}


def from_url(url: str) -> StorePath:
    """Return the path of an `s3://`, `gs://` or `https://` URL."""
    library()
    return _parse(url, {})


def from_upath(path: Any) -> Any:
    """Return a `StorePath` for a `UPath` if nothing is lost by that, or else the `UPath`."""
    stock = _has_stock_client(path) and importlib.util.find_spec("obstore")
    options = _translate(_SCHEMES[path.protocol], path.storage_options) if stock else None
    return path if options is None else _parse(str(path), options)


def _has_stock_client(path: Any) -> bool:
    """Tell whether a `UPath`'s options say all about its server and credentials."""
    fsspec = importlib.import_module("fsspec")
    known = importlib.import_module("fsspec.registry").known_implementations
    loaded = fsspec.registry.get(path.protocol)
    client = loaded.__module__ if loaded else known.get(path.protocol, {}).get("class", "")
    configured = fsspec.config.conf.keys() & _SCHEMES.keys()
    return client.startswith(("s3fs.", "gcsfs.", "fsspec.")) and not configured


def _translate(scheme: str, given: Mapping[str, Any]) -> dict[str, str] | None:
    """Return obstore's options for fsspec's, or None if one has no equivalent."""
    options = {}
    for name, value in {**given, **(given.get("client_kwargs") or {})}.items():
        if name == "client_kwargs" or _IGNORED.fullmatch(name) or value is None:
            continue
        if scheme == "s3" and name in _S3_OPTIONS:
            if value:
                options[_S3_OPTIONS[name]] = "true" if value is True else value
        elif scheme == "gs" and name == "endpoint_url":
            options["base_url"] = value
        elif scheme == "gs" and name == "token" and value in ("anon", "google_default"):
            options |= {"skip_signature": "true"} if value == "anon" else {}
        elif scheme == "gs" and name == "token" and str(value).endswith(".json"):
            options["application_credentials"] = os.path.abspath(os.path.expanduser(value))
        elif scheme.startswith("http") and name == "headers":
            options |= value
        else:
            return None
    return options


def _parse(url: str, options: dict[str, str]) -> StorePath:
    scheme, _, rest = url.partition("://")
    scheme, (place, _, key) = _SCHEMES[scheme.lower()], rest.partition("/")
    web = scheme.startswith("http")
    if web:
        place = re.split("[?#]", place)[0]
    user, _, host = place.rpartition("@")
    pattern = r"([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?" if web else r"[\w.-]+"
    if not re.fullmatch(pattern, host) or (not web and re.search(r"\?.*=", key)):
        form = "host/path" if web else "bucket/key, with no query"
        raise ValueError(
            f"Expected a URL like {scheme}://{form}. In a user name or a password, write / as %2F."
        )
    if web:
        parts = urlsplit(f"//host{rest[len(place) :]}")
        key = unquote(parts.path)
        if parts.query:
            options["query"] = f"?{parts.query}"
        if user:
            login = unquote(user if ":" in user else f"{user}:").encode()
            options["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
    else:
        if user:
            if scheme != "s3" or ":" not in user:
                raise ValueError(f"Expected {scheme}://bucket/key, or s3://id:secret@bucket/key.")
            name, secret = map(unquote, user.split(":", 1))
            options |= {"access_key_id": name, "secret_access_key": secret}
        option, *variables = _ENDPOINTS[scheme]
        if server := options.get(option) or next(filter(None, map(os.getenv, variables)), None):
            options[option] = (server if "://" in server else f"http://{server}").rstrip("/")
    return StorePath(CloudStorage(Store(f"{scheme}://{host}", options))) / key
