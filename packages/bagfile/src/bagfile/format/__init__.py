"""The bytes of a bag: its layouts, checksums and compression. docs/format.md defines them."""

from bagfile import zstd as zstd  # Until granular-core has moved.
