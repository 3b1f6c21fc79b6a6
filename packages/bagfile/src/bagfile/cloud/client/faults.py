"""Turn obstore's errors into ours, and tell those that another attempt may get over.

obstore gives most faults one class and no attributes, so only the text tells them apart.
"""

import errno
import re
from collections.abc import Callable
from typing import Any

from bagfile.cloud.client.credentials import CHECK_SETTINGS
from bagfile.cloud.client.operations import swap, upload
from bagfile.errors import StoreError


class PassingFault(Exception):
    """An attempt failed in a way that the next may not."""


class PastTheEnd(StoreError):
    """A range starts where the object has ended."""


class Silence(PassingFault):
    """The server did not answer in time."""


class Unsupported(StoreError):
    """The server does not implement a request, or one of its headers."""


def is_obstores(error: BaseException) -> bool:
    """Tell obstore's errors, some of which have built-in classes, from those of our own code."""
    package = type(error).__module__.partition(".")[0]
    return package in ("obstore", "pyo3_runtime") or "Debug source" in str(error)


def explain(
    error: BaseException,
    operation: Any,
    url: str,
    has_worked: bool,
    relocate: Callable[[bool], str | None],
) -> Exception:
    """Return our error for one of obstore's. It quotes no credential and no server's page.

    Args:
        has_worked: Whether the credentials have served before, so that they may again.
        relocate: Switches to the bucket's region and returns it, if that may help. It is told
            whether the server has said that the bucket is elsewhere.
    """
    kind, text, is_s3 = type(error).__name__, str(error), url.startswith("s3:")
    where = f"Cannot {operation.__name__} {url}"
    report = text.partition("\nDebug source:\n")[2]
    # Without keys, URLs and the server's page, any of which may hold the words sought here.
    facts = re.sub(r'"(?:\\.|[^"\\])*"|\w+://\S+', "", report)
    status = int(found[1]) if (found := re.search(r"status: (\d{3})", facts)) else 0
    code = found[1] if (found := re.search(r"<Code>([A-Za-z]{1,40})</Code>", report)) else ""
    answer = f"the server answered {status} {code}".rstrip()
    if kind == "PanicException":  # As for a space in an endpoint.
        return ValueError(f"{where}: obstore cannot form the request. {CHECK_SETTINGS}")
    metadata = re.search(r"://[^/\s]+/(latest/api/token|computeMetadata/v1/)", report)
    if metadata or re.search("TokenRequest|PyErr", facts):
        return (PassingFault if has_worked else PermissionError)(
            f"{where}: no credentials were found, or they have expired. For a public bucket, "
            f"set {'AWS' if is_s3 else 'GOOGLE'}_SKIP_SIGNATURE=true"
        )
    # S3 answers 200 before it has copied or joined anything, and then tells in the body.
    if (status == 200 and code) or "InvalidMultipartResponse" in facts:
        return PassingFault(f"{where}: the server answered 200, but then {code or 'failed'}")
    if operation is upload and status == 404 and code != "NoSuchBucket":
        # The request that ends an upload was repeated, as after an answer that got lost.
        return PassingFault(f"{where}: {answer}")
    if kind == "FileNotFoundError" or status in (404, 410):
        missing = "No such bucket" if code == "NoSuchBucket" else "No such object"
        return FileNotFoundError(errno.ENOENT, missing, url)
    moved = "BareRedirect" in facts or status == 301 or "<Region>" in report
    # For a region that accounts must opt in to, S3 answers 400, and to a HEAD without a code.
    may_have_moved = moved or (status == 400 and "Timeout" not in code)
    if is_s3 and may_have_moved and (region := relocate(moved)):
        return PassingFault(f"{where}: the bucket is in {region}. Set AWS_REGION")
    if moved or code == "IllegalLocationConstraintException":
        return StoreError(f"{where}: the bucket is in another region. Set AWS_REGION.")
    if status in (401, 403) or "Token" in code:
        return PermissionError(
            f"{where}: {answer}. Check the credentials. Without the right to list a bucket, "
            "this is also the answer for an object that is missing."
        )
    if status in (408, 409, 429) or (status >= 500 and status != 501) or "Timeout" in code:
        return PassingFault(f"{where}: {answer}")
    if operation is swap and (status == 412 or kind == "PreconditionError"):
        return PassingFault(f"{where}: it keeps changing")
    if kind == "AlreadyExistsError":
        return FileExistsError(errno.EEXIST, "The object exists", url)
    if status == 416 or "StartTooLarge" in facts:
        return PastTheEnd(f"{where}: it ends before the range that was asked for.")
    if re.search(r"NotPartial|RangeNotSupported|NoContentRange|UnexpectedRange", facts):
        return StoreError(
            f"{where}: the server ignores requests for ranges. Use one that honours the "
            "Range header, or download the files."
        )
    if "InvalidCertificate" in facts:
        return StoreError(
            f"{where}: the server's certificate is not trusted. If an authority of your own "
            "signed it, name that one's file in SSL_CERT_FILE."
        )
    if status:
        return (Unsupported if status == 501 else StoreError)(f"{where}: {answer}.")
    if "HttpError" in facts and not re.search("kind: (Builder|Redirect)", facts):
        if re.search("Time(d)?[Oo]ut", facts):
            return Silence(f"{where}: the server did not answer in time")
        if "kind: Connect" in facts:
            return PassingFault(f"{where}: the server could not be reached")
        return PassingFault(f"{where}: the connection was cut")
    names = re.findall(r"(?m)^\s*(?:source: )?([A-Z][A-Za-z]+)(?: \{|\(|,)$", facts)
    return StoreError(f"{where}: obstore reports {' > '.join([kind, *names[:4]])}.")
