"""Tell whether the user has built a plain tensor from the sizes that `maxsize` gave."""

from typing import Any

from matchbox.state.lanes import Cohort


class BatchSize(int):
    """The number of examples, which notes it when an op of PyTorch's gets it as an argument."""

    cohort: Cohort

    @property
    def __torch_function__(self) -> Any:
        # PyTorch asks every argument. One that had it could not come first in `zeros(b, t)`.
        self.cohort.has_table = True
        raise AttributeError("__torch_function__")

    def __reduce__(self) -> Any:
        return int, (int(self),)


def batch_size(total: int, cohort: Cohort) -> int:
    size = BatchSize(total)
    size.cohort = cohort
    return size
