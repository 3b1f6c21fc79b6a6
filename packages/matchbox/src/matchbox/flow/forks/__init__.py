"""Batch the work inside an example: each item of a loop gets a lane of its own, in a *fork*.

That reorders the work, so it is only attempted. See `matchbox.state.speculation`.
"""
