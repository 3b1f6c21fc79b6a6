"""Find the type that holds all of a column's values unchanged.

Each value has a *kind*, such as "an integer that a double holds". Workers find the kinds in each
chunk, the kinds of all chunks add up to a set, and that set decides the type.
"""
