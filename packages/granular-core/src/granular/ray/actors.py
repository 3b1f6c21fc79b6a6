"""Call one function many times on a Ray cluster."""

import collections
import pickle
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import cloudpickle

from bagfile import require
from granular.utils import Closing


class _Worker:
    """Keeps the function between calls, with any model that it holds."""

    _function: Callable[[Any], Any] | None = None

    def call(self, shared: list[Any], item: Any) -> Any:
        import ray

        if self._function is None:  # Loaded here, a failure reaches the caller as what it is.
            self._function = pickle.loads(ray.get(shared[0]))
        return self._function(item)


class Actors(Closing):
    """Actors that share the calls of a function. One that dies is replaced, and its call repeated.

    Args:
        count: The most actors, by default as many as the cluster has room for now.
        options: What each needs, such as `num_gpus`, and any other option of a Ray actor.
    """

    def __init__(
        self, function: Callable[[Any], Any], count: int | None, options: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self._ray = ray = require("ray", "add columns on a cluster", '"ray[data]"')
        if not ray.is_initialized():
            ray.init()
        options = {"num_cpus": 1, "max_restarts": 3, "max_task_retries": 3, **options}
        self._count = count or _room(options, ray.cluster_resources())
        self._kind = ray.remote(**options)(_Worker)
        # Inside a list, a reference is not fetched for every call.
        self._shared = [ray.put(cloudpickle.dumps(function))]
        self._actors: list[Any] = []
        # An actor gets a call for each of these that ends. So one that Ray cannot place gets none.
        self._turns: dict[Any, Any] = {}

    def map(self, items: Sequence[Any]) -> Generator[Any, None, None]:
        """Yield the results in order, holding few of them at a time."""
        ray, ahead = self._ray, collections.deque[Any]()
        while len(self._actors) < min(self._count, len(items)):
            self._actors.append(actor := self._kind.remote())
            self._turns |= {actor.__ray_ready__.remote(): actor for _ in range(2)}
        for item in items:
            while len(ahead) >= 4 * len(self._actors) or (ahead and self._has_ended(ahead[0])):
                yield ray.get(ahead.popleft())
            [turn], _ = ray.wait(list(self._turns), fetch_local=False)
            actor = self._turns.pop(turn)
            ahead.append(actor.call.remote(self._shared, item))
            self._turns[ahead[-1]] = actor
        while ahead:
            yield ray.get(ahead.popleft())

    def _has_ended(self, call: Any) -> bool:
        return bool(self._ray.wait([call], timeout=0, fetch_local=False)[0])

    def close(self) -> None:
        """End the actors, which frees what they had of the cluster."""
        super().close()
        while self._actors:
            self._ray.kill(self._actors.pop())


def _room(options: Mapping[str, Any], total: Mapping[str, float]) -> int:
    needs = {"CPU": options["num_cpus"], "GPU": options.get("num_gpus")}
    needs |= {"memory": options.get("memory"), **(options.get("resources") or {})}
    fit = {name: int(total.get(name, 0) / need) for name, need in needs.items() if need}
    for name in (name for name, count in fit.items() if not count):
        raise ValueError(
            f"Each worker needs {needs[name]} of {name!r}, but the cluster has "
            f"{total.get(name, 0):g}. To wait until it grows, give the number of workers."
        )
    return min(fit.values(), default=1)
