"""The `Storage` for `s3://`, `gs://` and `https://` URLs. It is loaded only for one of those."""
