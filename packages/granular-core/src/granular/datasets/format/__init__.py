"""What a dataset's files hold, and what binds them together. See docs/reference/format.md."""
