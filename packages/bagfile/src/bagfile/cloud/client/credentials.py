"""Find the credentials and settings that AWS's and Google's own tools would use."""

import contextlib
import importlib
import importlib.util
import json
import os
import pathlib
from collections.abc import Callable
from datetime import UTC, timedelta
from typing import Any

from bagfile.extras import require

_VARIABLES = (
    "AWS_",
    "GOOGLE_",
    "STORAGE_EMULATOR_HOST",
    "NO_GCE_CHECK",
    "CLOUDSDK_CONFIG",
    "SSL_CERT_",
)
_KEYS = "access_key_id", "secret_access_key", "session_token"
# With one of these, obstore finds the credentials by itself.
_AWS_SOURCES = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS")
_GOOGLE_SOURCES = ("GOOGLE_APPLICATION_CRED", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_BEARER_TOKEN")
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_AWS_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
}
# boto3 renews credentials 15 minutes before they expire, so ask it more often than that.
_PROFILE_TTL = timedelta(minutes=10)
CHECK_SETTINGS = (
    "Check its storage options, the AWS_ or GOOGLE_ variables, and the files of profiles and "
    "credentials."
)


class BadLogin(ValueError):
    """A file of Google credentials cannot be used."""


def environment() -> tuple[tuple[str, str], ...]:
    """Return the variables that affect a client."""
    return tuple(sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES)))


def _is_set(*prefixes: str) -> bool:
    return any(name.startswith(prefixes) and value for name, value in environment())


def _is_true(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true")


def _is_file(path: str) -> bool:
    return os.path.isfile(os.path.expanduser(path))


def add_s3_options(options: dict[str, Any], client: dict[str, Any]) -> None:
    """Complete the options of an S3 store and of its HTTP client."""
    name = options.pop("profile", None)
    keys = [options.pop(key, "") for key in _KEYS]
    if not (keys[0] or name):
        keys = [os.environ.get(f"AWS_{key.upper()}", "") for key in _KEYS]
    unsigned = "skip_signature" in options or (_is_true("AWS_SKIP_SIGNATURE") and not name)
    profile = _profile(name, needed=not (keys[0] or unsigned))
    bundle = os.environ.get("AWS_CA_BUNDLE")
    if profile:
        settings = profile.get_scoped_config()
        own = profile.full_config.get("services", {}).get(settings.get("services"), {}).get("s3")
        if server := (own or {}).get("endpoint_url") or settings.get("endpoint_url"):
            options.setdefault("endpoint", server.rstrip("/"))
        if settings.get("region") and not _is_set("AWS_REGION", "AWS_DEFAULT_REGION"):
            options.setdefault("region", settings["region"])
        bundle = bundle or settings.get("ca_bundle")
    if bundle:
        client["root_certificate"] = pathlib.Path(bundle).expanduser().read_bytes()
    if "endpoint" in options:  # Or else the variable of this name would win.
        options["aws_endpoint_url_s3"] = options["endpoint"]
    if unsigned:
        return
    if keys[0]:
        # obstore would mix them with the environment's, and send an empty token or a line's end.
        key, secret, token = (each.strip() or None for each in keys)
        if not secret:
            raise KeyError("secret_access_key")
        given = {"access_key_id": key, "secret_access_key": secret, "token": token}
        options["credential_provider"] = (given | {"expires_at": None}).copy
    elif profile and profile.get_credentials():
        provider = importlib.import_module("obstore.auth.boto3").Boto3CredentialProvider
        options["credential_provider"] = provider(profile, ttl=_PROFILE_TTL)
    elif _is_true("AWS_EC2_METADATA_DISABLED") and not _is_set(*_AWS_SOURCES):
        options["skip_signature"] = True


def _profile(name: str | None, needed: bool) -> Any:
    """Return botocore's session if there are profiles. Only it reads their roles and sign-ons."""
    if not (name or any(_is_file(os.environ.get(*file)) for file in _AWS_FILES.items())):
        return None
    if importlib.util.find_spec("boto3"):
        return importlib.import_module("botocore.session").Session(profile=name)
    usual = _is_file("~/.aws/credentials") and not _is_set(*_AWS_SOURCES)
    if name or (needed and (usual or _is_set("AWS_PROFILE"))):
        require("boto3", "use AWS profiles")
    return None


def add_gs_options(options: dict[str, Any]) -> None:
    """Complete the options of a GCS store."""
    given = options.keys() - {"base_url"} or _is_set(*_GOOGLE_SOURCES)
    usual = os.path.expandvars(r"%APPDATA%\gcloud") if os.name == "nt" else "~/.config/gcloud"
    gcloud = f"{os.environ.get('CLOUDSDK_CONFIG') or usual}/application_default_credentials.json"
    emulated = os.environ.get("STORAGE_EMULATOR_HOST")
    if not given and (emulated or (_is_true("NO_GCE_CHECK") and not _is_file(gcloud))):
        options["skip_signature"] = True
    login = options.pop("application_credentials", None)
    if "skip_signature" in options or (_is_true("GOOGLE_SKIP_SIGNATURE") and not login):
        # With a provider, obstore does not read a file of credentials, which it might refuse.
        options["credential_provider"] = {"token": "", "expires_at": None}.copy
        return
    login = login or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    if not (login := login or (not given and _is_file(gcloud) and os.path.expanduser(gcloud))):
        return
    kind = None
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        kind = json.loads(pathlib.Path(login).read_bytes())["type"]
    if not isinstance(kind, str):
        # A variable that holds the credentials themselves, in place of a name, is not quoted.
        name = login if _is_file(login) else "The file that was named for them"
        raise BadLogin(f"{name} has no Google credentials, or is missing. {CHECK_SETTINGS}")
    if kind in ("service_account", "authorized_user"):
        options["application_credentials"] = login
    else:
        options["credential_provider"] = _google_provider(login, kind)


def _google_provider(file: str, kind: str) -> Callable[[], dict[str, Any]]:
    """Have google-auth fetch the tokens, for a type of credentials that obstore does not know."""
    purpose, install = f"use {file}, of the type {kind:.40},", "'google-auth[requests]'"
    auth = require("google.auth", purpose, install)
    transport = require("google.auth.transport.requests", purpose, install)
    try:
        # Given scopes here, it would also make requests to find the project.
        login = auth.load_credentials_from_file(file)[0]
    except Exception as error:
        fault = type(error).__name__  # Its text may quote a credential.
    else:
        login = auth.credentials.with_scopes_if_required(login, [_GOOGLE_SCOPE])

        def provide() -> dict[str, Any]:
            login.refresh(transport.Request())
            expiry = login.expiry and login.expiry.replace(tzinfo=UTC)
            return {"token": login.token, "expires_at": expiry}

        return provide
    raise BadLogin(
        f"google-auth cannot {purpose[:-1]} ({fault}). Make the file again, or upgrade google-auth."
    )
