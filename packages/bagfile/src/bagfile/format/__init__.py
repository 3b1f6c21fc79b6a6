"""The bytes of a bag: its files, layouts and checksums. docs/format.md defines them."""
