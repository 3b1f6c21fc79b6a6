"""The old home of `granular.workers.cores`, until its last user has moved."""

from granular.workers import cores

__all__ = ["cores"]
