"""Pickles name classes by their module. This keeps those of earlier releases loading."""

import sys
from types import ModuleType
from typing import Any

from matchbox.state.lanes import Lanes
from matchbox.values.grouped import Grouped
from matchbox.values.layout import Layout
from matchbox.values.lists import UnevenList
from matchbox.values.number import Shape, number

# Saved data also names `masked.MaskedBatch`, `decorator.batch` and `decorator._restore`, and the
# present homes of these. Whatever of them moves needs a line here.
_MOVED: dict[str, dict[str, Any]] = {
    "matchbox.lanes": {"Lanes": Lanes},
    "matchbox.layout": {"Layout": Layout},
    "matchbox.number": {"Shape": Shape, "number": number},
    "matchbox.sequence": {"Steps": UnevenList},
    "matchbox.varied": {"Varied": Grouped},
}


for _name, _members in _MOVED.items():
    vars(sys.modules.setdefault(_name, ModuleType(_name))).update(_members)
