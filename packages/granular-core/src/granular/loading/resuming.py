"""Find the schedule and the position that a saved state leads to, with the same weights or new."""

import json
from collections.abc import Mapping
from typing import Any

from granular.arguments import whole
from granular.loading.schedule import Schedule, fingerprint
from granular.sources.reweighting import History


def resume(schedule: Schedule, state: Mapping[str, Any]) -> tuple[Schedule, int]:
    """Go on in the order that a state was saved in, which must be that of the schedule's source."""
    history, saved = schedule.history, _saved_mix(state)
    if saved and saved["reweighted"]:
        history = history.after(saved, _pass_of(state), _first_untouched(state))
    else:
        history = History.of(history.base) if history.reweighted else history
        history = history.in_pass(_pass_of(state))
    schedule = schedule.following(history).measuring_as(state)
    return schedule, schedule.load(state)


def reweight(schedule: Schedule, state: Mapping[str, Any]) -> tuple[Schedule, int]:
    """Go on in each branch of the schedule's mix from where it stood in a state."""
    if "spread" in state:
        raise ValueError(
            "The state is from amid the last batches of a pass, which were spread over the ranks. "
            "Take one more batch with the old weights, and save again."
        )
    saved = _saved_mix(state) or _saved_branch(schedule, state)
    history = schedule.history.after(saved, _pass_of(state), _first_untouched(state))
    schedule = schedule.following(history).measuring_as(state)
    # `after` has compared the branches and their datasets, and a plan compares its groups.
    ours = {key: value for key, value in state.items() if key != "datasets"} | schedule.identity()
    return schedule, schedule.load(ours)


def _pass_of(state: Mapping[str, Any]) -> int:
    return whole("pass", state.get("pass", 0), 0)


def _first_untouched(state: Mapping[str, Any]) -> int:
    """Return the step from which the order may change. A plan's window is finished first."""
    cursor = state.get("cursor")
    begun = isinstance(cursor, Mapping) and cursor.get("done") and cursor.get("stop")
    return whole("step", begun or state["step"], 0)


def _saved_mix(state: Mapping[str, Any]) -> dict[str, Any] | None:
    if "mix" not in state:
        return None
    try:
        saved = json.loads(state["mix"])
        return {key: saved[key] for key in ("branches", "trees", "reweighted")}
    except (TypeError, ValueError, KeyError):
        raise ValueError(
            f"The state's mix is {state['mix']!r:.80}. Load the dict from save() as it was."
        ) from None


def _saved_branch(schedule: Schedule, state: Mapping[str, Any]) -> dict[str, Any]:
    """Describe a run that had one of the branches as its only source."""
    plan, passes = schedule.order.removeprefix(schedule.history.base._order()), _pass_of(state)
    for branch in schedule.history.branches:
        shift, ids = passes * (branch.bare._end or 0), state.get("datasets", [])
        alone = fingerprint(branch.wrapped._order() + plan, passes, shift)
        if alone == state.get("fingerprint") and branch.reads(ids):
            return {"branches": [[branch.name, ids, shift]], "trees": [[0, 0]]}
    raise ValueError(
        "The state has no 'mix', and is not that of one of this loader's sources alone. If an "
        "earlier release saved it, load it into a loader with the old weights, and save it again. "
        "Only a Transform, Select, Window, Interleave or Mix may lie around a Mix whose weights "
        "change."
    )
