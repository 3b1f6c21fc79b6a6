"""`export`, and the modules that Parquet needs beyond JSON Lines."""
