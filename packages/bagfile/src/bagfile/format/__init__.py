"""The bytes of a bag: its layouts, checksums and compression. docs/format.md defines them."""
