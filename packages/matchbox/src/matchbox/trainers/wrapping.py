"""Replacing a method of another library's class."""

import functools
from collections.abc import Callable
from typing import Any


def around(owner: type, name: str, replacement: Callable[..., Any]) -> None:
    """Have a method call `replacement(original, self, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, method)
