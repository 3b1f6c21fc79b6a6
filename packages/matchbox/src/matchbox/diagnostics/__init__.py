"""What a user sees of a run: tracebacks without our frames, and the report of `explain`."""
