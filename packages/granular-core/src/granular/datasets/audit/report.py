"""The faults that an audit finds, and what it could not check."""

import re
from dataclasses import dataclass, field
from typing import Any

from granular.datasets.format.spec import Spec

# Past this many, faults are counted and not kept.
MAX_LISTED = 10_000


@dataclass
class Damage:
    """One fault.

    Attributes:
        indices: The datapoints that it spoils. Empty if there are none, or they are not known.
        key: Their key, or None for all keys.
        shard: The shard's number, or None in a dataset without shards.
        file: The file or folder at fault.
        reason: What is wrong with it. For several datapoints, this may describe only the first.
    """

    indices: range
    key: str | None
    shard: int | None
    file: str
    reason: str


def _kind(reason: str) -> str:
    """Strip the numbers and details, in which faults of one kind differ."""
    return re.sub(r"\d+|: .*", "", reason)


@dataclass
class Report:
    """What `verify` found.

    Attributes:
        length: The number of datapoints, including those known to be lost.
        damaged: How many of them are damaged or lost.
        damage: The first 10,000 faults.
        unlisted: The number of further faults.
        undecoded: For each key that should have been decoded but has no codec, why not.
        unfinished: None, or the message that the dataset's writer or import has not finished it.
        notes: What limits the check, such as a lack of checksums.
        copied: The number of datapoints in the copy, if one was asked for.
    """

    spec: Spec = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict, kw_only=True)
    length: int = 0
    damaged: int = 0
    damage: list[Damage] = field(default_factory=list)
    unlisted: int = 0
    undecoded: dict[str, str] = field(default_factory=dict)
    unfinished: str | None = None
    notes: list[str] = field(default_factory=list)
    copied: int | None = None

    @property
    def ok(self) -> bool:
        """Whether everything was checked, and is sound and whole."""
        return not (self.damage or self.undecoded or self.unfinished)

    def add(self, damage: Damage) -> None:
        """Keep a fault, or extend the last one if this continues it."""
        # The remedies in a reader's errors are for programs, and the same for every fault.
        damage.reason = re.sub(r"(?<=\.) (Restore|Or keep) .*", "", damage.reason)
        last = self.damage[-1] if self.damage else None
        if (
            last
            and (last.indices and damage.indices and last.indices.stop == damage.indices.start)
            and (last.key, last.file) == (damage.key, damage.file)
            and _kind(last.reason) == _kind(damage.reason)
        ):
            last.indices = range(last.indices.start, damage.indices.stop)
        elif len(self.damage) < MAX_LISTED:
            self.damage.append(damage)
        else:
            self.unlisted += 1
