"""The loops in C, against plain operations in float64."""

import math
import shutil

import pytest
import torch
from torch.nn import functional as F

from trainkeel.families.seqnn import attention
from trainkeel.families.seqnn.fast import blockwise, lookup
from trainkeel.families.seqnn.fast.native import conv, loops
from trainkeel.families.seqnn.fast.native.pool import MaxOfPairs
from trainkeel.families.seqnn.layers import Mode
from trainkeel.families.seqnn.norms import EPSILON, BatchNorm
from trainkeel.kernels import library

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True, params=[1, 3])
def called(request, monkeypatch):
    """The names of the loops that have run, on one thread and on several."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    torch.manual_seed(0)
    names, run = set(), loops.run
    monkeypatch.setattr(loops, "run", lambda name, *rest: (names.add(name), run(name, *rest)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: request.param)
    return names


def assert_same(fast, plain, *inputs):
    """Compare the outputs and all gradients, each relative to its largest value."""
    results, grad = [], None
    for function, dtype in (fast, torch.float32), (plain, torch.float64):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        out = function(*leaves)
        grad = torch.randn_like(out) if grad is None else grad
        results.append([out, *torch.autograd.grad(out, leaves, grad.to(dtype))])
    for found, expected in zip(*results, strict=True):
        assert found.shape == expected.shape
        assert (found - expected).abs().max() <= 1e-5 * expected.abs().max() + 1e-6


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize("shape", [(2, 1, 16, 16), (3, 301, 19, 74), (1, 1030, 136, 40)])
def test_a_convolution(width, shape):
    batch, length, inputs, outputs = shape
    x, weight = torch.randn(batch, length, inputs), torch.randn(outputs, inputs, width)
    assert conv.can_take(x, weight)

    def plain(x, weight, bias):
        return F.conv1d(x.mT, weight, bias, padding="same").mT

    assert_same(conv.Convolve.apply, plain, x, weight, torch.randn(outputs))


@pytest.mark.parametrize("channels", [16, 41])
def test_the_maximum_of_pairs(channels):
    x = torch.randint(4, (2, 10, channels)).float()  # with many ties
    assert_same(MaxOfPairs.apply, lambda x: F.max_pool1d(x.mT, 2).mT, x)
    x[0, 0], x[0, 3] = math.nan, math.nan
    assert MaxOfPairs.apply(x)[0, :2].isnan().all()


@pytest.mark.parametrize("rate", [0, 0.2])
@pytest.mark.parametrize("has_positions", [False, True])
@pytest.mark.parametrize("shape", [(2, 2, 5, 3, 2), (1, 1, 150, 20, 48), (2, 3, 128, 32, 64)])
def test_attention(shape, has_positions, rate, called):
    *first, keys, values = shape
    inputs = [torch.randn(*first, size) / 2 for size in (keys, keys, values)]
    if has_positions:
        inputs += [torch.randn(*first, keys), torch.randn(first[1], 2 * first[2] - 1, keys) / 2]
    dropped = blockwise.draw_dropped(inputs[0], rate) if rate else []

    def by(attend):
        return lambda q, k, v, p=None, r=None: attend(q, k, v, p, r, dropped)

    assert_same(by(blockwise.attend), by(attention._attend), *inputs)
    assert called == {"attend", "attend_backward"}


@pytest.mark.parametrize(("width", "pool"), [(1, 1), (7, 8), (15, 2), (4, 256)])
def test_the_look_up(width, pool, called):
    bases = torch.randint(5, (2, 3 * 256), dtype=torch.uint8)

    def plain(weight, bias):
        padded = F.pad(lookup.one_hot(bases, weight.dtype).mT, ((width - 1) // 2, width // 2))
        return F.max_pool1d(F.conv1d(padded, weight, bias), pool).mT

    def fast(weight, bias):
        return lookup.look_up(bases, weight, bias, pool)

    assert_same(fast, plain, torch.randn(32, 4, width), torch.randn(32))
    assert called == {"look_up", "look_up_backward"}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("shape", [(2, 8, 3), (3, 700, 40), (1, 5, 32)])
def test_batch_norm_and_gelu(shape, training):
    norm = BatchNorm(shape[2], keep=0.9).train(training)
    norm.running_mean.normal_()
    moving = norm.running_mean.double(), norm.running_var.double()
    del norm.weight, norm.bias

    def fast(x, weight, bias):
        norm.weight, norm.bias = weight, bias
        assert norm.can_fuse_gelu(x, Mode(fast=True))
        return norm.with_gelu(x, Mode(fast=True))

    def plain(x, weight, bias):
        y = F.batch_norm(x.mT, *moving, weight, bias, training, eps=EPSILON).mT
        return F.gelu(y, approximate="tanh")

    assert_same(fast, plain, 3 * torch.randn(shape) + 2, *(4 * torch.randn(2, shape[2])))
    torch.testing.assert_close(norm.running_mean, moving[0].float())


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_no_loop_hides_a_number_that_is_not_finite(bad):
    def spoilt(*shape):
        values = torch.randn(shape)
        values.view(-1)[3] = bad
        return values

    ones, bases = torch.ones(1, 1, 9, 4), torch.randint(4, (1, 64), dtype=torch.uint8)
    outputs = [
        blockwise.attend(ones, spoilt(1, 1, 9, 4), ones, None, None, []),
        lookup.look_up(bases, spoilt(16, 4, 3), None, 8),
        conv.Convolve.apply(spoilt(1, 9, 16), torch.ones(16, 16, 5), None),
        BatchNorm(16, keep=0.9).eval().with_gelu(spoilt(1, 9, 16), Mode(fast=True)),
    ]
    assert [bool(out.isfinite().all()) for out in outputs] == [False] * 4


def test_a_code_of_no_base_and_a_tracer_keep_the_loops_out(called, monkeypatch):
    weight = torch.randn(16, 4, 3)
    with pytest.raises((IndexError, RuntimeError)):
        lookup.look_up(torch.full((1, 8), 9, dtype=torch.uint8), weight, None, 2)
    monkeypatch.setattr(library, "is_traced", lambda: True)
    lookup.look_up(torch.zeros(1, 8, dtype=torch.uint8), weight, None, 2)
    assert not called
