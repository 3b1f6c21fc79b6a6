"""Appending records."""
