"""Make obstore's clients, with the credentials that other tools would find."""

import importlib.util
import os
import re
import urllib.error
import urllib.request
from datetime import timedelta
from typing import Any

from bagfile.remote.settings import network
from bagfile.remote.store import Store, library

_VARIABLES = ("AWS_", "GOOGLE_", "STORAGE_EMULATOR_HOST", "NO_GCE_CHECK")
# With one of these, obstore finds the credentials by itself.
_AWS_SOURCES = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS")
_GOOGLE_SOURCES = ("GOOGLE_APPLICATION_CRED", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_BEARER_TOKEN")
# boto3 renews credentials 15 minutes before they expire, so ask it more often than that.
_PROFILE_TTL = timedelta(minutes=10)


def environment() -> tuple[tuple[str, str], ...]:
    """Return the variables that a client depends on."""
    return tuple(sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES)))


def _is_set(prefixes: tuple[str, ...]) -> bool:
    return any(name.startswith(prefixes) and value for name, value in environment())


def _is_true(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true")


def _is_file(path: str) -> bool:
    return os.path.isfile(os.path.expanduser(path))


def _s3_options(options: dict[str, Any]) -> None:
    profile = options.pop("profile", None)
    if "endpoint" in options:  # Or else the variable of this name would win.
        options["aws_endpoint_url_s3"] = options["endpoint"]
    if "access_key_id" in options and "secret_access_key" in options:
        # As options, they would be sent with the environment's session token.
        keys = {name: options.pop(name) for name in ("access_key_id", "secret_access_key")}
        keys |= {"token": options.pop("session_token", None), "expires_at": None}
        options["credential_provider"] = keys.copy
        return
    if options.keys() & {"access_key_id", "skip_signature"} or _is_true("AWS_SKIP_SIGNATURE"):
        return
    if not profile and _is_set(_AWS_SOURCES):
        return
    files = {
        "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
        "AWS_CONFIG_FILE": "~/.aws/config",
    }
    if profile or any(_is_file(os.environ.get(name, default)) for name, default in files.items()):
        # Only boto3 reads profiles, with their roles and single sign-on.
        if importlib.util.find_spec("boto3"):
            session = importlib.import_module("boto3").Session(profile_name=profile)
            if session.get_credentials():
                provider = importlib.import_module("obstore.auth.boto3").Boto3CredentialProvider
                options["credential_provider"] = provider(session, ttl=_PROFILE_TTL)
                return
        elif profile or _is_set(("AWS_PROFILE",)) or _is_file("~/.aws/credentials"):
            raise ImportError("AWS profiles need a library: pip install boto3", name="boto3")
    if _is_true("AWS_EC2_METADATA_DISABLED"):
        options["skip_signature"] = True


def find_region(store: Store) -> str | None:
    """Ask S3 where a bucket is. It tells anyone, in a header that obstore does not pass on."""
    url = f"{store.options.get('endpoint', 'https://s3.amazonaws.com')}/{store.host}"
    request = urllib.request.Request(url, method="HEAD")
    try:
        answer = urllib.request.urlopen(request, timeout=network.timeout_seconds)
    except urllib.error.HTTPError as refusal:
        answer = refusal
    except (OSError, ValueError):
        return None
    with answer:
        region: str = answer.headers.get("x-amz-bucket-region", "")
    return region if re.fullmatch(r"[a-z0-9-]{1,40}", region) else None


def _gs_options(options: dict[str, Any]) -> None:
    given = options.keys() - {"base_url"} or _is_set(_GOOGLE_SOURCES)
    emulated = os.environ.get("STORAGE_EMULATOR_HOST")
    logged_in = _is_file("~/.config/gcloud/application_default_credentials.json")
    if not given and (emulated or (_is_true("NO_GCE_CHECK") and not logged_in)):
        options["skip_signature"] = True


def make_client(store: Store, client: dict[str, Any], retry: dict[str, Any]) -> Any:
    """Return obstore's client for a bucket or a web server."""
    stores, options = library().store, dict[str, Any](store.options)
    server = options.get("endpoint") or options.get("base_url") or store.root
    client["allow_http"] = server.startswith("http://")
    if store.scheme == "s3":
        _s3_options(options)
        kind, first = stores.S3Store, store.host
    elif store.scheme == "gs":
        _gs_options(options)
        kind, first = stores.GCSStore, store.host
    else:
        kind, first = stores.HTTPStore, f"{store.root}/{options.pop('query', '')}"
        client["default_headers"], options = options, {}
    try:
        return kind(first, client_options=client, retry_config=retry, **options)
    except Exception as error:
        name = type(error).__name__  # Its text may quote a credential.
    raise ValueError(
        f"Cannot make a client for {store.root} ({name}). Check its storage options, the "
        "AWS_ or GOOGLE_ variables, and the files of credentials that they name."
    )
