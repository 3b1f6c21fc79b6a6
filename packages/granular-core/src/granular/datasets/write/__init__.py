"""From datapoints to committed and finished shards."""
