"""A seekable record file: bytes in, bytes out."""

from bagfile.records import Records

__all__ = ["Records"]
