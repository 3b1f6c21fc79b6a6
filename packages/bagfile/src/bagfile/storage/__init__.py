"""Where a bag's files are kept."""
