"""Calls made by rewritten code. `routing.call` is the way in, and `tables` has the exceptions."""
