import pytest
import torch

from matchbox import MaskedBatch
from matchbox.rules.index import stepping
from matchbox.rules.operands import finite


@pytest.fixture(autouse=True)
def _repeatable():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The tensors are tiny, and threads only wait for each other.
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def make():
    """`make((2, 0, 5), 3)` is a batch of shapes (1, 2, 3), (1, 0, 3) and (1, 5, 3)."""

    def make(*sizes, dtype=torch.float64, high=None):
        count = len(next(size for size in sizes if isinstance(size, tuple)))
        shapes = [[s[i] if isinstance(s, tuple) else s for s in (1, *sizes)] for i in range(count)]
        examples = [torch.randint(high, s) if high else torch.randn(s, dtype=dtype) for s in shapes]
        return MaskedBatch.fromlist(examples, [isinstance(size, tuple) for size in sizes])

    return make


@pytest.fixture
def x(make):
    return make((3, 1, 6, 2, 6, 4), 4)


@pytest.fixture
def unchecked(monkeypatch):
    """Rules go on when they meet inf or NaN, as they do on a GPU."""
    monkeypatch.setattr(finite, "_CHECKED_DEVICES", set())


@pytest.fixture
def as_if_large(monkeypatch):
    """Small batches are read step by step in the way that large ones are."""
    monkeypatch.setattr(stepping, "FEW", 0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return request.param
