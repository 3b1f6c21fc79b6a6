"""Stored values as Arrow arrays or as JSON, and back. Only the `arrow_` modules load pyarrow."""
