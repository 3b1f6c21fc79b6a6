"""The readers, which turn indices and masks into decoded datapoints and batches."""
