"""Record what a file cannot show of a dataset, so that an import gives the same dataset back."""

import math
from typing import Any

import numpy as np

from granular.codecs import BUILTIN, TypeName
from granular.datasets import missing_codec
from granular.tools.exporting.source import Source

_MAX_PLACES, _MAX_KINDS = 2000, 100


class Description:
    """The spec, the attributes, and the kinds of value at each place within each key."""

    def __init__(self, source: Source) -> None:
        self._attrs = source.attrs
        self._spec = {
            key: name
            for key, name in source.spec.items()
            if key not in source.raw
            and (TypeName(name).base in (*BUILTIN, "zarr") or TypeName(name).media)
            and not missing_codec(key, name)
        }
        self._forms: dict[str, dict[str, set[str]]] = {key: {} for key in source.spec}

    def add(self, key: str, value: Any, place: str = "") -> None:
        """Count a value of a key."""
        if value is None:
            return
        kind = type(value).__name__
        if isinstance(value, np.ndarray | np.generic):
            dtype = value.dtype.kind if value.dtype.kind in "US" else value.dtype.str
            kind = " ".join(map(str, ["array", dtype, *(() if value.size else value.shape)]))
        elif isinstance(value, bytes):
            kind = "bytes"
        elif isinstance(value, float) and not math.isfinite(value):
            kind = "not finite"
        elif isinstance(value, list | tuple):
            kind = "list"
            for item in value:
                self.add(key, item, f"{place}[]")
        elif isinstance(value, dict):
            kind = "dict" if all(isinstance(name, str) for name in value) else "pairs"
            for name, item in value.items():
                if kind == "pairs":
                    self.add(key, name, f"{place}<>")
                self.add(key, item, f"{place}.{name}" if kind == "dict" else f"{place}[]")
        self.mark(key, place, kind)

    def mark(self, key: str, place: str, kind: str) -> None:
        """Count a kind of value, within bounds, as a dict may have new keys in every row."""
        forms = self._forms[key]
        if place in forms or len(forms) < _MAX_PLACES or kind == "json":
            kinds = forms.setdefault(place, set())
            if len(kinds) < _MAX_KINDS or kind == "json":
                kinds.add(kind)

    @property
    def is_needed(self) -> bool:
        """Whether JSON Lines alone might give other types, values or attributes."""
        inferred = {"utf8": "str", "int": "int", "float": "float", "bool": "bool"}
        return bool(self._attrs.keys() - {"column_order"}) or any(
            self._forms[key].get("") != {inferred.get(name)} for key, name in self._spec.items()
        )

    def as_json(self) -> dict[str, Any]:
        """Return the description in the types of JSON."""
        forms = {
            key: {place: sorted(kinds) for place, kinds in self._forms[key].items()}
            for key in self._spec
        }
        return {"spec": self._spec, "attrs": self._attrs, "forms": forms}
