"""`export`, and a module for each file format that it writes."""
