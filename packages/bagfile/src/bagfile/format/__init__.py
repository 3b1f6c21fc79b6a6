"""The bytes of a bag: its files, layouts and checksums. docs/format.md defines them."""

from bagfile import zstd as zstd  # Until granular-core has moved.
