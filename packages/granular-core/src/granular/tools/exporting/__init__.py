"""`export`, with what it reads and a module for each format."""
