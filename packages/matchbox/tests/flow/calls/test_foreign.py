"""Compiled code and NumPy's ecosystem run once for each example, with no help from the user."""

import array
import difflib
import struct
import zlib

import numpy as np
import pytest
import torch

import matchbox
from matchbox import BatchError
from matchbox.testing import assert_matches_loop


@pytest.fixture
def scipy():
    pytest.importorskip("scipy")
    import scipy.interpolate
    import scipy.ndimage
    import scipy.optimize
    import scipy.sparse.csgraph
    import scipy.spatial
    import scipy.special

    return scipy


def matching(scipy, x):
    rows, columns = scipy.optimize.linear_sum_assignment(x[0].detach())
    return x[0, torch.as_tensor(rows), torch.as_tensor(columns)]


def matching_in_a_branch(scipy, x):
    if x.size(1) % 2:
        return matching(scipy, x * 2)
    return x[0, 0]


def neighbours(scipy, x):
    tree = scipy.spatial.KDTree(x[0].detach().numpy())
    return tree.n, x[0, torch.as_tensor(tree.query(np.zeros(4))[1])]


def components(scipy, x):
    graph = scipy.sparse.csr_matrix((x[0] @ x[0].T).detach() > 1)
    return int(scipy.sparse.csgraph.connected_components(graph)[0])


def callback_with_a_closure(scipy, x):
    target = x.detach().mean()

    def gap(t):
        return t - float(target) if t > -50 else -1.0

    return scipy.optimize.brentq(gap, -100, 100)


def fills_a_buffer(scipy, x):
    smooth = torch.zeros(4, dtype=x.dtype)
    scipy.ndimage.uniform_filter1d(x[0, 0].detach(), 3, output=(out := np.zeros(4)))
    return smooth + torch.from_numpy(out)


def raises_for_some(scipy, x):
    try:
        return len(scipy.optimize.linear_sum_assignment(x[0].detach() / (x.size(1) % 2))[0])
    except ValueError:
        return -1


def changes_a_result(scipy, x):
    smooth = scipy.ndimage.gaussian_filter(x[0].detach(), 1)
    smooth[0] = 0
    return torch.from_numpy(smooth)


def fills_a_new_matrix(scipy, x):
    matrix = scipy.sparse.eye(3).tolil()
    matrix.setdiag(x[0, 0, :3].tolist(), k=x.size(1) % 2)
    return matrix.toarray()


def a_ufunc_gives_a_tensor(scipy, x):
    return scipy.special.erf(x.detach()).flip(1)


PROGRAMS = [matching, matching_in_a_branch, neighbours, components, callback_with_a_closure]
PROGRAMS += [fills_a_buffer, raises_for_some, changes_a_result, fills_a_new_matrix]
PROGRAMS += [a_ufunc_gives_a_tensor]


@pytest.mark.parametrize("program", PROGRAMS)
def test_scipy(program, scipy, x):
    assert_matches_loop(matchbox.batch(lambda x: program(scipy, x)), x)


def test_python_own_library(make):
    @matchbox.batch
    def digest(tokens):
        own = tokens[0].tolist()
        ratio = difflib.SequenceMatcher(None, own, own[::-1]).ratio()
        return ratio, zlib.crc32(bytes(own) + struct.pack("q", tokens.sum())), array.array("q", own)

    assert_matches_loop(digest, make((3, 1, 6), high=9))


def test_each_example_calls_once_and_in_order(scipy, x):
    seen = []

    def record(window):
        seen.append(float(window[0]))
        return 0.0

    run = matchbox.batch(lambda x: scipy.ndimage.generic_filter(x[0, :, 0], record, 1))
    run(x)
    assert seen == torch.cat(x.examples(), 1)[0, :, 0].tolist()


def test_an_array_that_all_examples_agree_on_stays_plain(scipy, x):
    @matchbox.batch
    def smooth(x):
        weights = torch.from_numpy(scipy.ndimage.gaussian_filter(np.eye(4), 1))
        return torch.conv1d(x.mT, weights[..., None])

    assert_matches_loop(smooth, x, strict=True)


def test_each_example_draws_its_own_unless_all_have_seeded(scipy, x):
    @matchbox.batch
    def draw(x, seeded):
        if seeded:
            np.random.seed(0)
        return x[0, 0, 0] * 0 + float(scipy.stats.norm.rvs())

    pytest.importorskip("scipy.stats")
    assert len(set(draw(x, False).data.tolist())) == 6
    assert_matches_loop(draw, x, True)


def test_pillow(make):
    image = pytest.importorskip("PIL.Image")

    @matchbox.batch
    def shrink(x):
        return torch.tensor(np.array(image.fromarray(x[0].byte().numpy()).resize((2, 2))))

    assert_matches_loop(shrink, make((3, 5, 4), 4, high=255))


def test_explain_names_the_call(scipy, x):
    with matchbox.explain() as report:
        matchbox.batch(lambda x: matching(scipy, x))(x)
    assert [each.op for each in report.fallbacks] == ["linear_sum_assignment"]


def test_a_shared_object_may_be_asked(scipy, x):
    tree = scipy.spatial.cKDTree(np.eye(4))
    assert_matches_loop(matchbox.batch(lambda x: tree.query(x[0].detach())[1]), x)


def test_a_shared_object_may_not_keep_an_example(scipy, make):
    curve, matcher = scipy.interpolate.BarycentricInterpolator([0, 1]), difflib.SequenceMatcher()

    def interpolate(x):
        curve.set_yi(x[0, :2])
        return curve(0.5)

    def compare(x):
        matcher.set_seqs(x[0].tolist(), [1, 2])
        return matcher.ratio()

    for program in (interpolate, compare):
        with pytest.raises(BatchError, match=r"which they share.*per_example"):
            matchbox.batch(program)(make((2, 3, 4), high=5))
        assert_matches_loop(matchbox.per_example(program), make((2, 3, 4), high=5))


def test_a_shared_object_may_not_be_reset_and_used(scipy, x):
    points = pytest.importorskip("scipy.stats.qmc").Halton(1)

    @matchbox.batch
    def sample(x):
        points.reset()
        return points.random(x.size(1))

    with pytest.raises(BatchError, match=r"reset\(\) and then random\(\)"):
        sample(x)


def test_a_shared_array_may_not_be_written(scipy, x):
    out = np.zeros(4)
    smooth = matchbox.batch(lambda x: scipy.ndimage.uniform_filter1d(x[0, 0], 3, output=out))
    with pytest.raises(BatchError, match="the examples share"):
        smooth(x)


def test_a_subclass_of_a_compiled_class_is_not_filled_by_all(scipy, x):
    class Tree(scipy.spatial.cKDTree):
        def __init__(self, points):
            super().__init__(points)

    with pytest.raises(BatchError, match="which they share"):
        matchbox.batch(lambda x: Tree(x[0]).n)(x)
