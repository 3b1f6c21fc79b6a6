"""Sets of examples, and the set that the running code applies to."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from matchbox import upcalls
from matchbox.errors import mark_partial, refusal
from matchbox.state.call import CALL, OUTSIDE
from matchbox.state.speculation import forbid

Ints = NDArray[np.int64]
T = TypeVar("T")
_MOST_SINGLES = 4096


class lazy(Generic[T]):
    """`functools.cached_property`, without the lock that it takes in Python 3.11."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make, self.__doc__ = make, make.__doc__

    def __get__(self, instance: Any, owner: Any = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._make.__name__] = self._make(instance)
        return value


class Fork:
    """A lane for each item of some examples, so that their items run as one batch.

    Its lanes have numbers of their own. Values from around it serve them too, by their owners.
    """

    def __init__(self, parent: "Lanes", owners: Ints) -> None:
        self.parent = parent
        self.owners = owners  # For each lane, the number of the parent's lane that has its item.

    def lanes(self) -> "Lanes":
        lanes = Lanes.all(len(self.owners))
        lanes.cohort.fork = self
        return lanes


class Cohort:
    """The examples of one batch as it was built. What is computed from it has the same cohort."""

    fork: Fork | None = None  # Set if these are no examples, but their items.
    call: object = None  # Stands for the latest call that it took part in. See `Guests`.
    looks = 0  # How often the user has looked at it whole, as with `data` or `batch_sum()`.
    asked: frozenset[int] = frozenset()  # The sizes that `maxsize` has told the user.
    has_table = (
        False  # Whether PyTorch was given the batch size from `maxsize`. See `padded_sizes`.
    )
    split_by_sizes = True  # Whether the latest condition on it followed from sizes alone.


class Guests:
    """Says which batches a call may use.

    A batch that an earlier call saw may have been left on a module or in a global, and its
    examples have nothing to do with the ones at hand. So it must be among the arguments.
    """

    def __init__(self, cohorts: list[Cohort], given: Callable[[], Iterable[Cohort]]) -> None:
        calls = {cohort.call for cohort in cohorts}
        self._call = (calls.pop() if len(calls) == 1 else None) or object()
        self._given = given
        self._invite(cohorts)

    def _invite(self, cohorts: Iterable[Cohort]) -> None:
        for cohort in cohorts:
            cohort.call = self._call

    def knows(self, cohort: Cohort) -> bool:
        if cohort.call is not self._call:
            self._invite([cohort] if cohort.call is None else self._given())
        return cohort.call is self._call

    def admit(self, cohort: Cohort) -> None:
        if not self.knows(cohort):
            raise refusal(
                "This value belongs to the examples of an earlier batch. It may have been left on "
                "a module, in a global or in another object. Reset it between batches or, if it "
                "does belong to these examples, pass it as an argument."
            )


class Lanes:
    """Some of the `total` examples of a batch. Bit `i` of `bits` stands for example `i`."""

    # Set by `join_dims(0, ...)`, for `maxsize`. No shape tells folded heads from a transpose.
    folded = False
    static: Any = None  # Their layout with no dynamic dimension. See `Layout.of`.

    def __init__(self, bits: int, total: int, cohort: Cohort | None = None) -> None:
        self.bits = bits
        self.total = total
        self.cohort = cohort or Cohort()
        self.count = bits.bit_count()
        self.cache: dict[Any, Any] = {}

    @classmethod
    def all(cls, total: int) -> "Lanes":
        return cls((1 << total) - 1, total)

    @classmethod
    def union(cls, parts: Iterable["Lanes"]) -> "Lanes":
        bits, part = 0, None
        for part in parts:
            bits |= part.bits
        return cls(0, 0) if part is None else part.some(bits)

    def some(self, bits: int) -> "Lanes":
        """Other examples of the same batch."""
        return Lanes(bits, self.total, self.cohort)

    def everyone(self) -> "Lanes":
        return self if self.count == self.total else self.some((1 << self.total) - 1)

    @lazy
    def ids(self) -> Ints:
        """The examples' positions in the whole batch, ascending."""
        packed = np.frombuffer(self.bits.to_bytes(-(-self.total // 8), "little"), np.uint8)
        return np.unpackbits(packed, bitorder="little").nonzero()[0]

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Lanes) and self.bits == other.bits and self.total == other.total
        return same and self.cohort.fork is other.cohort.fork  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self.bits)

    def __bool__(self) -> bool:
        return self.bits != 0

    def __and__(self, other: "Lanes") -> "Lanes":
        if self.cohort.fork is not other.cohort.fork:
            inner, outer = (self, other) if self._is_within(other) else (other, self)
            return inner.where(outer._flags[inner.owners(outer)])
        bits = self.bits & other.bits
        if bits == other.bits:  # Reuse an object where possible, for its caches.
            return other
        return self if bits == self.bits else other.some(bits)

    def __sub__(self, other: "Lanes") -> "Lanes":
        if self.cohort.fork is not other.cohort.fork:
            self.owners(other)  # Raises unless these lie within.
            other = self & other
        return self.some(self.bits & ~other.bits)

    def _is_within(self, other: "Lanes") -> bool:
        fork = self.cohort.fork
        while fork is not None and fork is not other.cohort.fork:
            fork = fork.parent.cohort.fork
        return fork is other.cohort.fork

    @lazy
    def _flags(self) -> NDArray[np.bool_]:
        flags = np.zeros(self.total, np.bool_)
        flags[self.ids] = True
        return flags

    def owners(self, outer: "Lanes") -> Ints:
        """For each lane, the lane that it is an item of, numbered as those of `outer` are."""
        ids, fork = self.ids, self.cohort.fork
        while fork is not outer.cohort.fork:
            if fork is None:
                raise refusal("This value was made for one item of a loop, and has outlived it.")
            ids, fork = fork.owners[ids], fork.parent.cohort.fork
        return ids

    def owning(self, outer: "Lanes | None" = None) -> "Lanes":
        """The lanes that these are items of: those of `outer`'s fork, or else the examples."""
        lanes, wanted = self, None if outer is None else outer.cohort.fork
        while lanes.cohort.fork is not wanted:
            lanes = lanes._parents
        return lanes

    @lazy
    def _parents(self) -> "Lanes":
        fork = self.cohort.fork
        if fork is None:
            raise refusal("This value was made for one item of a loop, and has outlived it.")
        return fork.parent.having(fork.owners[self.ids]) & fork.parent

    def having(self, ids: Any) -> "Lanes":
        """The lanes of the same batch that have these numbers, which may repeat."""
        flags = np.zeros(self.total, np.bool_)
        flags[ids] = True
        return self.some(int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little"))

    def where(self, keep: NDArray[np.bool_]) -> "Lanes":
        """The lanes whose flag is set, given one flag for each lane."""
        ids = self.ids[keep]
        if len(ids) == self.count:
            return self
        if not len(ids):
            return self.some(0)
        lanes = self.having(ids)
        lanes.__dict__["ids"] = ids
        return lanes

    def singles(self) -> list["Lanes"]:
        if self.total > _MOST_SINGLES:  # Each takes a bit for every lane.
            forbid("works on one item at a time", forks_only=True)
        return [self.some(1 << lane) for lane in self.ids.tolist()]

    def require(self, part: "Lanes") -> None:
        """Raise unless a value with these lanes can be used by every lane of `part`."""
        if part.cohort is not self.cohort:
            part = part.owning(self)
            if part.cohort is not self.cohort and (guests := CALL.get().guests) is not None:
                guests.admit(self.cohort)
                guests.admit(part.cohort)
        if part.total != self.total:
            raise refusal(
                f"A batch of {self.total} examples meets a batch of {part.total}. "
                "Batches that are used together must hold the same examples."
            )
        if part.bits & ~self.bits:
            raise refusal(
                f"A value is missing for example {(part - self).ids[0]}: it was made in a branch "
                "or loop step that this example did not run. Give it a value before the branch "
                "or loop, and keep the code that uses it under @matchbox.batch."
            )

    def are(self, part: "Lanes") -> bool:
        """`require`, and whether there are no other lanes."""
        if part is self:
            return True
        self.require(part)
        return part.bits == self.bits and part.cohort.fork is self.cohort.fork

    def __reduce__(self) -> Any:
        return Lanes, (self.bits, self.total)

    def __setstate__(self, saved: dict[str, Any]) -> None:
        """Release 0.1.0 saved the attributes, among which there was no cohort."""
        Lanes.__init__(self, saved["bits"], saved["total"])

    def positions(self, part: "Lanes") -> Ints:
        """Where each lane of `part`, or its owner, lies among these."""
        self.require(part)
        ids = part.ids if part.cohort is self.cohort else part.owners(self)
        return ids if self.count == self.total else self.ids.searchsorted(ids)


# None outside `@batch`, where an op applies to all the examples of its operands.
ACTIVE: ContextVar[Lanes | None] = ContextVar("matchbox.lanes", default=None)


class Narrowed:
    """The rows that ops have gathered for the latest lanes, so that no batch is narrowed twice."""

    __slots__ = ("lanes", "rows")

    def __init__(self) -> None:
        self.reset()

    def reset(self, lanes: Lanes | None = None) -> None:
        self.lanes = lanes
        self.rows: dict[Any, Any] = {}


@contextmanager
def running(lanes: Lanes | None) -> Iterator[None]:
    """Run a block on `lanes`. The caller cannot go on without some, so none may be abandoned."""
    outer = ACTIVE.get()
    # A checkpoint must gather the same rows when it runs again, so blocks share none.
    token, state = ACTIVE.set(lanes), CALL.set(CALL.get().but(catcher=None, narrowed=Narrowed()))
    try:
        yield
    except Exception as error:
        if outer is not None and ACTIVE.get() not in (None, outer):
            mark_partial(error)
        raise
    finally:
        ACTIVE.reset(token)
        CALL.reset(state)
        forget_narrowed()


def among(entries: Sequence[tuple[Lanes, T]], lanes: Lanes) -> list[tuple[Lanes, T]]:
    """The entries, cut down to the examples in `lanes`."""
    if entries and entries[0][0].cohort.fork is not lanes.cohort.fork:
        bits = lanes.owning(entries[0][0]).bits
    else:
        bits = lanes.bits
    return [(part & lanes, value) for part, value in entries if part.bits & bits]


def forget_narrowed() -> None:
    if (narrowed := CALL.get().narrowed) is not None:
        narrowed.reset()


def diverged() -> bool:
    """Whether only some of the examples are running."""
    lanes = ACTIVE.get()
    return lanes is not None and lanes.count != lanes.total


def deferred(func: Callable[..., Any], lanes: Lanes) -> Callable[..., Any]:
    """`func` for PyTorch to call later, as it does with a hook or a checkpoint."""
    return partial(upcalls.resume, lanes, func) if CALL.get().decorated else func


def leave_call() -> None:
    """For a copy of the context, whose code is no part of the call that made the copy."""
    CALL.set(OUTSIDE)
    ACTIVE.set(None)
