"""Sources: pure functions from a step number to a datapoint.

Each class here wraps readers, sequences, functions of the step or other sources. A seed gives
the same order on every machine and in every release.
"""

from granular.sources.changes import Select, Transform, Window
from granular.sources.choices import Epochs, Sample, Subset, Truncate
from granular.sources.merges import Concat, Interleave, Mix
from granular.sources.parts import split

__all__ = [
    "Concat",
    "Epochs",
    "Interleave",
    "Mix",
    "Sample",
    "Select",
    "Subset",
    "Transform",
    "Truncate",
    "Window",
    "split",
]
