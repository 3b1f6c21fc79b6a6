"""Check all of a dataset's files and records, and report the damage instead of raising."""
