"""Iterators, lists, dicts, sets and deques whose items differ between examples."""

from matchbox.flow.containers.forking import restore_forked as _restore  # noqa: F401  Old pickles.
