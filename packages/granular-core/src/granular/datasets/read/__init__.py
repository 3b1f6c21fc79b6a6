"""From a datapoint's index to its records and values."""
