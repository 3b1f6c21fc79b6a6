"""Read records from snapshots of bags: mapped, copied in parts, or by ranges."""
