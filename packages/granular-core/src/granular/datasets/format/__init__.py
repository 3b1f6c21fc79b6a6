"""What a dataset's files hold, and how they are bound together. docs/format.md defines it."""
