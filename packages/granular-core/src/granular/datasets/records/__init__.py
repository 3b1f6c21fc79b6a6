"""From a datapoint's index to its records: locating them, and reading them without a reader."""
