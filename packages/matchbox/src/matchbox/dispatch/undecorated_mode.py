"""Watch the ops of a module that is given a batch, but has no decorator."""

from typing import Any

from torch import Tensor, nn

from matchbox import private
from matchbox.dispatch.mode import PerExampleMode, draw, run_plain
from matchbox.dispatch.router import dispatch
from matchbox.errors import refusal
from matchbox.masked import MaskedBatch
from matchbox.mutation import writes
from matchbox.outside import seeds
from matchbox.rules.create.draws import is_random
from matchbox.rules.table import VIEWS
from matchbox.state.lanes import Lanes, running
from matchbox.tracking import ownership, provenance
from matchbox.values.base import PerExample, contents, find, leaves

_DRAWN = "_drawn_once"  # Marks the plain tensors that hold a draw which all examples share.


class Receiver:
    """A module without the decorator that has been given a batch."""

    has_split = False  # Whether its own code has drawn for each example.
    has_flipped = False  # Whether it has so drawn a single number, as one does for a condition.

    def __init__(self, module: nn.Module, lanes: Lanes, given: Any, witness: seeds.Witness) -> None:
        self.module, self.lanes, self.witness = module, lanes, witness
        self.looks = {lanes.cohort: lanes.cohort.looks}
        for x in given:
            if isinstance(x, PerExample):
                self.looks[x._lanes.cohort] = x._lanes.cohort.looks
        self._seen = witness.seen

    def has_looked_across(self) -> bool:
        """If so, its plain tensors may hold all examples, as `x.data` does."""
        return any(cohort.looks != before for cohort, before in self.looks.items())

    def has_drawn(self) -> bool:
        return self.witness.seen != self._seen

    def finish(self, result: Any) -> None:
        """A draw that has met only the whole batch, and no example by itself, counts once."""
        drawn = [x for x in contents(result) if provenance.is_drawn(x)]
        for x in drawn if provenance.POOLED in provenance.sources_of(drawn) else ():
            if self.witness.mixed or x._axes:
                raise refusal(
                    f"{type(self.module).__name__} drew numbers for each example, and then used "
                    "them with a tensor that holds the whole batch. Make that draw outside the "
                    "module, or after it has looked at the whole batch."
                )
            provenance.keep_first(x)

    def is_initialising(self, written: list[Tensor]) -> bool:
        if not written or isinstance(written[0], nn.Parameter):
            return bool(written)
        own = (p for p in self.module.parameters() if not nn.parameter.is_lazy(p))
        return private.storage_id(written[0]) in map(private.storage_id, own)


class UndecoratedMode(PerExampleMode):
    """The same for a `Receiver`, in which no examples are singled out as running."""

    _has_shared_draws = False
    _unmixed: seeds.Witness | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        carries = self._has_shared_draws and _carries_a_draw(args, kwargs)
        if self._unmixed and _mixes(args, kwargs):
            self._unmixed.mixed, self._unmixed = True, None
        for arg in args:
            if type(arg) is MaskedBatch:
                return dispatch(func, args, kwargs)
        scope = ownership.current()
        receiver = scope and scope.receiver
        reads = func.__name__ == "__get__" and func not in VIEWS
        if not scope or not receiver or reads or find((args, kwargs)) is not None:
            return super().__torch_function__(func, types, args, kwargs)
        written = writes.targets(func, args, kwargs)
        if is_random(func, args, kwargs) and not receiver.is_initialising(written):
            receiver.witness.seen += 1
            if not receiver.has_looked_across():
                if private.is_checkpointing():
                    raise refusal(
                        "This checkpoint could not draw each example's numbers again. Decorate "
                        "the module with @matchbox.batch."
                    )
                with running(receiver.lanes):
                    result = draw(func, args, kwargs, receiver.lanes)
                self._unmixed = None if receiver.witness.mixed else receiver.witness
                single = type(result) is MaskedBatch and result._rows.shape[1:].numel() == 1
                receiver.has_split = True
                receiver.has_flipped |= single and not result._axes
                return result
            carries = self._has_shared_draws = True
        result = run_plain(func, args, kwargs, scope, receiver.lanes)
        if receiver.has_drawn() and type(result) is Tensor and receiver.has_looked_across():
            storage = private.storage_id(result)
            scope.sources[storage] = scope.sources.get(storage, frozenset()) | {provenance.POOLED}
        for tensor in leaves((result, written)) if carries else ():
            if type(tensor) is Tensor:
                vars(tensor)[_DRAWN] = True
        return result


def _mixes(args: Any, kwargs: Any) -> bool:
    drawn = any(map(provenance.is_drawn, leaves((args, kwargs))))
    return drawn and not provenance.is_from_sizes((args, kwargs), True)


def _carries_a_draw(args: Any, kwargs: Any) -> bool:
    drawn = [x for x in leaves((args, kwargs)) if type(x) is Tensor and _DRAWN in vars(x)]
    batch = find((args, kwargs)) if drawn else None
    if batch is not None and any(x.shape[:1] != (batch._lanes.total,) for x in drawn):
        raise refusal(
            "All examples would share these random numbers, since the module drew them after it "
            "looked at the whole batch. Draw them first, or with an op such as torch.randn_like(x)."
        )
    return bool(drawn)
