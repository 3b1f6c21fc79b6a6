"""Tables from what is called to the handler that runs in its place. `flow.libraries` fills them.

To support a new builtin or library call, add one entry to the table for its kind:

    @IN_C.instead_of(len)
    def _len(value):
        return value._length() if isinstance(value, UnevenList) else DECLINED
"""

from abc import ABCMeta
from collections.abc import Callable, Container, Iterable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeVar

from matchbox.values.columns import DECLINED

H = TypeVar("H", bound=Callable[..., Any])  # A handler.
Test = Callable[[Any], bool]
_MOST_KEPT = 512


class _Entry(NamedTuple):
    handler: Callable[..., Any]
    when: Test | None  # A further test of the callable.
    takes_callable: bool


class CallTable:
    """A handler is given the callable and then the call's arguments.

    Handlers are tried from the most specific: by the callable itself, by its type, by the type
    that it is a method of, and by its module. Under one key, those with a condition come first.
    """

    def __init__(self) -> None:
        self._by_identity: dict[Any, list[_Entry]] = {}
        self._by_type: dict[type, list[_Entry]] = {}
        self._by_owner: dict[type, list[_Entry]] = {}
        self._by_module: dict[str, list[_Entry]] = {}
        self._found: dict[Any, list[_Entry]] = {}  # The results of `_applicable`.
        self._prefixes: list[str] = []  # Each is ahead of those that it starts with.

    def function(self, *functions: Any) -> Callable[[H], H]:
        """Handle these functions or classes. One in Python stands for all with the same code."""
        return self._adder(self._by_identity, map(_identity, functions))

    def instead_of(self, *functions: Any) -> Callable[[H], H]:
        """As `function`, for a handler that takes only the call's arguments."""
        return self._adder(self._by_identity, map(_identity, functions), takes_callable=False)

    def instance(self, *kinds: type, when: Test | None = None) -> Callable[[H], H]:
        """Handle the callables that are instances of these types."""
        return self._adder(self._by_type, kinds, when)

    def method(self, *owners: type, names: Container[str] = ()) -> Callable[[H], H]:
        """Handle the bound methods of these types' instances: those in `names`, or else all."""
        return self._adder(
            self._by_owner, owners, (lambda f: f.__name__ in names) if names else None
        )

    def module(self, *prefixes: str, when: Test | None = None) -> Callable[[H], H]:
        """Handle the callables whose `home` starts with one of these."""
        self._prefixes = sorted({*self._prefixes, *prefixes}, reverse=True)
        return self._adder(self._by_module, prefixes, when)

    def __contains__(self, func: Any) -> bool:
        """Whether this very callable has an entry."""
        return _identity(func) in self._by_identity

    def handler_of(self, func: Any) -> Callable[..., Any]:
        """The handler that `instead_of` was given for a builtin."""
        return self._by_identity[_identity(func)][0].handler

    def entries(self, func: Any) -> list[_Entry]:
        lists = [self._by_identity.get(_identity(func), [])]
        lists += [self._by_type.get(base, []) for base in type(func).__mro__]
        owner, module = type(getattr(func, "__self__", None)), home(func)
        lists += [self._by_owner.get(base, []) for base in owner.__mro__]
        lists += [self._by_module[start] for start in self._prefixes if module.startswith(start)]
        return [entry for entries in lists for entry in entries]

    def _applicable(self, func: Any, key: Any) -> list[_Entry]:
        found = [entry for entry in self.entries(func) if entry.when is None or entry.when(func)]
        if key is not None:
            if len(self._found) >= _MOST_KEPT:  # So that classes can die.
                self._found.clear()
            self._found[key] = found
        return found

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of the first handler that takes the call, or `DECLINED`."""
        kind, key = type(func), None  # One key stands for callables that no test tells apart.
        if kind is BuiltinFunctionType:
            owner = type(func.__self__)
            is_method = func.__module__ is None and not issubclass(owner, type)
            key = (owner, func.__name__) if is_method and func.__self__ is not None else func
        elif kind is type or kind is ABCMeta:
            key = func
        elif kind is MethodType and isinstance(func.__self__, (list, dict, set)):
            key = type(func.__self__), func.__func__
        if (entries := self._found.get(key)) is None:
            entries = self._applicable(func, key)
        for handler, _, takes_callable in entries:
            given = (func, *args) if takes_callable else args
            if (result := handler(*given, **kwargs)) is not DECLINED:
                return result
        return DECLINED

    def _adder(
        self,
        index: dict[Any, list[_Entry]],
        keys: Iterable[Any],
        when: Test | None = None,
        takes_callable: bool = True,
    ) -> Callable[[H], H]:
        def add(handler: H) -> H:
            for key in keys:
                index.setdefault(key, []).append(_Entry(handler, when, takes_callable))
                index[key].sort(key=lambda entry: entry.when is None)
            self._found.clear()
            return handler

        return add


def _identity(func: Any) -> Any:
    """`dict.fromkeys` is a new but equal object each time, and other callables may not hash."""
    if type(func) is FunctionType:
        return func.__code__
    return func if type(func) is BuiltinFunctionType else id(func)


def home(func: Any) -> str:
    """The module that holds a callable's code, and a dot. A wrapper's `__module__` is another's."""
    if type(func) is FunctionType:
        return f"{func.__globals__.get('__name__')}."
    return f"{getattr(func, '__module__', None)}."


# Library functions written in Python. One handler is chosen for each code object, so it may not
# decline. With none, the function runs as it is.
IN_PYTHON = CallTable()
# Functions and classes written in C. Their arguments are first recorded as read.
IN_C = CallTable()
# Any callable but a Python function. It is asked before the usual handling of methods, classes and
# C code, and nothing is recorded for it.
FIRST = CallTable()
