"""The requests that a `Store` can attempt. Errors quote these functions' names."""

from typing import Any, NamedTuple


class Version(NamedTuple):
    """What tells an object from another that had its name."""

    size: int
    etag: str | None
    modified: float  # 0 if there is an ETag.


def _version(meta: dict[str, Any]) -> Version:
    etag = meta["e_tag"]
    return Version(meta["size"], etag, 0 if etag else meta["last_modified"].timestamp())


def find(client: Any, key: str) -> Version:
    return _version(client.head(key))


def read(client: Any, key: str, span: tuple[int, int] | None) -> tuple[Any, Version]:
    result = client.get(key, options={"range": span} if span else None)
    version = _version(result.meta)
    return result.bytes(), version


def write(client: Any, key: str, data: Any, exclusive: bool) -> None:
    client.put(key, data, mode="create" if exclusive else "overwrite", use_multipart=False)


def swap(client: Any, key: str, old: bytes, new: bytes, conditional: bool) -> bool:
    result = client.get(key)
    meta, found = result.meta, bytes(result.bytes())
    if found == old:
        # S3 compares the ETag, and GCS the version, which some of its emulators do not give.
        known = meta["version" if type(client).__name__ == "GCSStore" else "e_tag"]
        mode = {name: meta[name] for name in ("e_tag", "version") if meta[name]}
        client.put(key, new, mode=mode if conditional and known else None, use_multipart=False)
    return found in (old, new)  # An earlier attempt's answer may have been lost.


def upload(client: Any, key: str, data: Any, part: int) -> None:
    client.put(key, data, use_multipart=True, chunk_size=part, max_concurrency=8)


def copy(client: Any, key: str, target: str) -> None:
    client.copy(key, target)


def delete(client: Any, key: str) -> None:
    client.delete(key)


def browse(client: Any, key: str) -> list[str]:
    found = client.list_with_delimiter(key or None)
    paths = [*found["common_prefixes"], *(meta["path"] for meta in found["objects"])]
    return sorted({path.rpartition("/")[2] for path in paths if path != key})


def search(client: Any, key: str, most: int | None) -> list[tuple[str, Version]]:
    stream = client.list(key or None, chunk_size=most or 1000)
    found: list[Any] = next(iter(stream), []) if most else stream.collect()
    return [(meta["path"], _version(meta)) for meta in found]
