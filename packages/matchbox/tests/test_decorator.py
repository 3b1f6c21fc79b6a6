"""What `@batch` accepts, and what it keeps of the function."""

import functools
import pickle
import runpy
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import matchbox
from matchbox import BatchError, MaskedBatch
from matchbox.testing import assert_matches_loop


class Base(nn.Module):
    def forward(self, x):
        return x if x.size(1) > 2 else -x


@matchbox.batch
class Child(Base):
    def __init__(self):
        super().__init__()
        self.__scale = 3

    def forward(self, x, shift=1, *, times=2):
        if x.sum() > 0:
            x = super().forward(x) * self.__scale
        return Child.fold(x) * times + shift

    @staticmethod
    def fold(x):
        return x if x.sum() > 0 else x.abs()

    @classmethod
    def twice(cls, x):
        return cls.fold(x) * 2 if x.size(1) > 1 else x

    @torch.no_grad()
    def sign(self, x):
        return 1 if x.sum() > 0 else -1


def test_classes_keep_super_defaults_and_private_names(x):
    for method in (Child(), Child.fold, Child.twice, Child().sign, nn.Sequential(Child(), Child())):
        assert_matches_loop(method, x, strict=True)


def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


def test_closures_stay_live_and_other_decorators_stack(x):
    @matchbox.batch
    @logged
    def scaled(x):
        return x * factor if x.sum() > 0 else x

    for factor in (2, 3):  # noqa: B007
        assert_matches_loop(scaled, x, strict=True)
    assert scaled.__name__ == "scaled"


def test_tracebacks_show_the_users_line(x):
    @matchbox.batch
    def fail(x):
        for step in x.unbind(1):
            if step.sum() > 0:
                raise KeyError("here")

    with pytest.raises(KeyError) as caught:
        fail(x)
    last = traceback.extract_tb(caught.tb)[-1]
    assert (last.name, last.line) == ("fail", 'raise KeyError("here")')


def test_a_variable_that_was_never_set(x):
    @matchbox.batch
    def unset(x):
        if x.size(1) > 100:
            y = x
        return y

    with pytest.raises(UnboundLocalError):
        unset(x)


def test_threads_do_not_share_lanes(make):
    batches = [make(tuple(range(1, n)), 4) for n in range(3, 11)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(Child(), batches))
    for batch, output in zip(batches, outputs, strict=True):
        torch.testing.assert_close(output.examples(), [Child()(x) for x in batch.examples()])


def test_results_are_plain_containers_that_pickle(x):
    result = matchbox.batch(lambda x: {"items": [x.sum(), x.size(1)]})(x)
    assert (type(result), type(result["items"])) == (dict, list)
    assert pickle.loads(pickle.dumps(result))["items"][1].examples() == [3, 1, 6, 2, 6, 4]


def test_source_is_python():
    text = matchbox.source(Child.forward)
    assert ".branch(" in text
    compile(text, "<rewritten>", "exec")


def test_what_cannot_be_decorated():
    def generator(x):
        yield x

    async def coroutine(x):
        return x

    with pytest.raises(BatchError, match=r"test_decorator.py:\d+: A generator"):
        matchbox.batch(generator)
    with pytest.raises(BatchError, match="async"):
        matchbox.batch(coroutine)
    with pytest.raises(BatchError, match="no source"):
        matchbox.batch(eval("lambda x: x"))
    with pytest.raises(TypeError, match="not a Base"):
        matchbox.batch(Base())


def test_an_edited_file_is_not_run_in_place_of_the_imported_one(tmp_path):
    path = tmp_path / "model.py"
    path.write_text("def f(x):\n    return x + 1\n")
    function = runpy.run_path(str(path))["f"]
    path.write_text("def f(x):\n    return x - 1\n")
    with pytest.raises(BatchError, match="has changed"):
        matchbox.batch(function)


def test_an_empty_batch_is_refused():
    with pytest.raises(BatchError, match="empty batch"):
        Child()(MaskedBatch(torch.ones(0, 2), torch.ones(0, 2), [True]))


def test_importing_patches_nothing():
    code = """
import torch
owners = torch.Tensor, torch.autograd.function._SingleLevelFunction, torch.nn.functional
before = [dict(vars(owner)) for owner in owners]
import matchbox
print(before == [dict(vars(owner)) for owner in owners])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"
