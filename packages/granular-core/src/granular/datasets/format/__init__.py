"""What a dataset's files hold, and how they are bound together. docs/reference/format.md defines it."""
