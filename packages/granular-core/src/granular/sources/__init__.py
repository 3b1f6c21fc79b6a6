"""Sources: pure functions from a step number to a datapoint.

Each class here wraps readers, sequences, functions of the step or other sources. A seed gives
the same order on every machine and in every release.
"""

# To add a source, subclass one of these in its file, as its docstring says, and list it below.
#   sampling.Sampler      chooses items of one source
#   transforming.Wrapper  changes each datapoint of one source
#   combining.Combiner    deals the steps to several sources
from granular.sources.combining import Concat, Interleave, Mix
from granular.sources.filtering import Filter
from granular.sources.sampling import Epochs, Sample, Subset, Truncate
from granular.sources.scanning import Piece, Scan
from granular.sources.splitting import split
from granular.sources.transforming import Select, Transform, Window
from granular.sources.windows import Windows

__all__ = [
    "Concat",
    "Epochs",
    "Filter",
    "Interleave",
    "Mix",
    "Piece",
    "Sample",
    "Scan",
    "Select",
    "Subset",
    "Transform",
    "Truncate",
    "Window",
    "Windows",
    "split",
]
