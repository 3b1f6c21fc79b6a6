"""Requests to a bucket or a web server: credentials, single attempts, errors and retries."""
