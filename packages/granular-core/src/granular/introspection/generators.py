"""The random generators that the user's code holds, of Python, NumPy and torch alike."""

import random
import sys
from typing import Any

import numpy as np


def global_ones() -> dict[str, Any]:
    """Return the global generators, which `from random import random` holds too."""
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    found = {"python": vars(random)["_inst"], "numpy": vars(np.random.mtrand)["_rand"]}
    return found if torch is None else found | {"torch": torch}


def among(objects: list[Any]) -> list[Any]:
    """Return the generators among some objects, but for the global ones."""
    kinds = np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random
    torch = getattr(sys.modules.get("torch"), "Generator", random.Random)
    found = [x for x in objects if issubclass(type(x), kinds) or torch in type(x).__mro__]
    found = [x.bit_generator if isinstance(x, np.random.Generator) else x for x in found]
    legacy = [x for x in (*found, global_ones()["numpy"]) if isinstance(x, np.random.RandomState)]
    others = {*map(id, global_ones().values()), *(id(x._bit_generator) for x in legacy)}
    unique = {id(x): x for x in found if id(x) not in others}
    return [x for x in unique.values() if not isinstance(x, random.SystemRandom)]


def get_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        generator.set_state(state)


def seed(generator: Any, number: int) -> None:
    """Put a generator in the state that belongs to a 64-bit number."""
    if isinstance(generator, random.Random):
        generator.seed(number)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(number).state
    elif not isinstance(generator, np.random.RandomState):
        generator.manual_seed(number)
    elif type(bits := generator._bit_generator) is np.random.MT19937:
        # Two words: with one, a stream would repeat itself within 100,000 steps.
        generator.seed(divmod(number, 2**32))
    else:
        generator.set_state({**type(bits)(number).state, "has_gauss": 0, "gauss": 0.0})


def count_spawned(objects: list[Any]) -> int:
    """Count the generators that these objects have spawned, which no seeding can undo."""
    seeds: list[Any] = [x.seed_seq for x in among(objects) if isinstance(x, np.random.BitGenerator)]
    seeds = [x for x in (*seeds, *objects) if type(x) is np.random.SeedSequence]
    return sum(x.n_children_spawned for x in seeds)
