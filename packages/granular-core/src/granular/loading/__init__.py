"""From a source to batches.

`loader` hands out the batches that `prefetch` gets, by running the jobs of a `schedule` inline or
on workers. For each job, `batching` has `read` read the steps into columns, and cuts those into
batches.
"""
