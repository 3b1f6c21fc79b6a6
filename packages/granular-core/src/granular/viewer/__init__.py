"""Look at a dataset: on a local page, or as a table in a notebook."""
