"""Write shards in Ray's tasks."""

from collections.abc import Iterable, Mapping
from typing import Any

from granular.datasets import StagedDataset
from granular.ray.blocks import rows


def datasink(staged: StagedDataset, spec: Mapping[str, str]) -> Any:
    """Return Ray's view of a dataset. The class is made here, so that importing us needs no Ray."""
    from ray.data import Datasink

    class GranularDatasink(Datasink):  # type: ignore[misc]
        def write(self, blocks: Iterable[Any], ctx: Any) -> tuple[int, list[Any]]:
            return ctx.task_idx, staged.write(row for block in blocks for row in rows(block, spec))

        def on_write_complete(self, write_result: Any) -> None:
            by_task = sorted(write_result.write_returns, key=lambda result: result[0])
            shards = [shard for _, written in by_task for shard in written]
            if (stored := sum(map(len, shards))) != write_result.num_rows:
                raise RuntimeError(
                    f"Ray counted {write_result.num_rows} rows, but its tasks stored {stored}."
                )
            staged.commit(shards)

    return GranularDatasink()
