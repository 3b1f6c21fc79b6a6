"""The bytes of a bag: its files, layouts and checksums. docs/reference/format.md defines them."""
