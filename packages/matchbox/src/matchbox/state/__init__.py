"""The state of the running call: its records, which examples run, and which have raised."""
