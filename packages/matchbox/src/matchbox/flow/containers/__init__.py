"""Iterators, lists, dicts, sets and deques whose items differ between examples."""

from matchbox.flow.containers.local import restore_uneven as _restore  # noqa: F401  Old pickles.
