"""From datapoints to files.

A writer (`writers`) turns each datapoint into records (`encoding`) and hands them to its output,
which is `in_place` on a disk and `uploaded` in a store. An output fills one shard at a time
(`shard_writer`), and says in the manifest whether the dataset is finished (`manifest_writer`).
`journal`, `staging` and `indexing` are the other three ways in which a dataset gets finished.
"""
