"""Append records so that a kill loses nothing that was committed."""
