"""Reductions, indexing, copies, factories and sampling, beyond torch's own samples."""

import subprocess
import sys

import pytest
import torch
from oracle import agrees, rejects

from torch_fake import FakeTensorMode


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def index(*shape):
    return torch.zeros(shape, dtype=torch.long)


def mask(*shape):
    return ones(*shape, dtype=torch.bool)


def nhwc():
    return ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)


VALID = {
    "sum takes its dtype from out": lambda: torch.sum(ones(2, 3), 0, out=ones(0, dtype=torch.float64)),
    "no dims means all, except for any": lambda: (ones(2, 3).sum(()), ones(2, 3).any(())),
    "any keeps uint8": lambda: ones(2, 3, dtype=torch.uint8).any(0),
    "integers sum to int64": lambda: (mask(3).sum(), ones(3, dtype=torch.int8).cumsum(0)),
    "reducing a scalar": lambda: (ones().max(0), ones().topk(1), ones().kthvalue(1), ones().sort()),
    "sort keeps the order of dimensions": lambda: nhwc()[:, :, ::2].sort(),
    "mode into outs": lambda: torch.mode(ones(3, 4), out=(ones(0), index(0))),
    "out of the right shape keeps its strides": lambda: torch.cumsum(ones(2, 3), 0, out=ones(3, 2).t()),
    "cat of channels-last": lambda: (torch.cat([nhwc(), nhwc()]), torch.cat([nhwc(), nhwc().contiguous()])),
    "cat casts to out": lambda: torch.cat([index(2), mask(1)], out=ones(0)),
    "roll and flip": lambda: (nhwc().roll((1, 2), (0, 3)), nhwc().roll(1), nhwc().flip(1)),
    "index follows the source": lambda: (nhwc()[:, index(2)], nhwc()[index(2, 1), :, index(3)]),
    "assigning under a mask": lambda: ones(3, 4).index_put_((mask(3),), ones(3, 4)),
    "index_add onto its own input": lambda: torch.index_add(x := ones(3), 0, index(1), ones(1), out=x),
    "scatter keeps the offset": lambda: [ones(4, 3)[row].slice_scatter(ones(1), 0, 2) for row in (1, 2)],
    "a number among elements": lambda: torch.isin(1, index(3)),
    "ranges": lambda: (torch.arange(0, 1, 0.3), torch.arange(7, -2, -4), torch.arange(0.5, 4.2, 1, dtype=torch.long)),
    "a range fills out as it is": lambda: torch.arange(6, out=index(2, 3)),
    "linspace between tensors": lambda: torch.linspace(ones(), ones(dtype=torch.complex64), 3),
    "randint below a tensor": lambda: torch.randint_like(ones(2), torch.tensor(4)),
    "normal broadcasts": lambda: torch.normal(ones(3, 1), ones(4, 2).t()[0]),
}
INVALID = {
    "mean of integers": lambda: index(3).mean(),
    "dimension out of range": lambda: ones(2, 3).sum(2),
    "dimension twice": lambda: ones(2, 3).amax((0, -2)),
    "max of nothing": lambda: ones(0).max(),
    "argmax along an empty dimension": lambda: ones(0, 3).argmax(0),
    "amax into another dtype": lambda: torch.amax(ones(2, 3), 0, out=ones(0, dtype=torch.float64)),
    "indices of another dtype": lambda: torch.max(ones(2, 3), 0, out=(ones(0), ones(0))),
    "sort of complex numbers": lambda: ones(3, dtype=torch.complex64).sort(),
    "topk of too many": lambda: ones(3).topk(4),
    "kthvalue of too many": lambda: ones(3).kthvalue(4),
    "cumsum of the wrong dtype in place": lambda: ones(3).cumsum_(0, dtype=torch.float64),
    "searchsorted batches": lambda: torch.searchsorted(ones(3, 4), ones(5, 4)),
    "float index": lambda: ones(3).index_select(0, ones(1)),
    "gather with a larger index": lambda: ones(3, 3).gather(0, index(3, 4)),
    "gather onto its source": lambda: torch.gather(x := ones(3), 0, index(3), out=x),
    "scatter of another dtype": lambda: ones(3).scatter(0, index(1), index(1)),
    "index_add counts": lambda: ones(5).index_add(0, index(3), ones(4)),
    "index_add from itself": lambda: (x := ones(3)).index_add_(0, index(3), x),
    "index_add onto an expanded tensor": lambda: ones(1).expand(3).index_add_(0, index(1), ones(1)),
    "indices do not broadcast": lambda: ones(5, 5).index_put_((index(3), index(4)), ones()),
    "assigned values do not fit": lambda: ones(5, 3).index_put_((index(4),), ones(4, 4)),
    "assigned values do not fit a mask": lambda: ones(5, 3).index_put_((mask(5),), ones(5, 4)),
    "mask of another shape": lambda: ones(5, 3).index_put_((mask(4),), ones()),
    "assigned values of another dtype": lambda: ones(5).index_put_((index(2),), index(2)),
    "too many indices": lambda: ones(5).index_put_((index(1), index(1)), ones()),
    "mask is not bool": lambda: ones(3).masked_fill(index(3), 0),
    "fill overflows": lambda: ones(3, dtype=torch.half).masked_fill(mask(3), -1e9),
    "full overflows": lambda: torch.full((3,), 300, dtype=torch.uint8),
    "put counts": lambda: ones(5).put_(index(3), ones(4)),
    "cat shapes": lambda: torch.cat([ones(3, 4), ones(3, 5)]),
    "cat cannot cast": lambda: torch.cat([ones(2)], out=index(0)),
    "cat onto an input": lambda: torch.cat([x := ones(2)], out=x),
    "stack shapes": lambda: torch.stack([ones(3), ones(4)]),
    "copy does not broadcast": lambda: ones(3).copy_(ones(2, 3)),
    "copy onto an expanded tensor": lambda: ones(1).expand(3).copy_(ones(3)),
    "view past the storage": lambda: ones(4).as_strided((5,), (1,)),
    "transposing three dimensions": lambda: ones(2, 2, 2).t_(),
    "bytes overflow": lambda: torch.empty(2**62),
    "elements overflow": lambda: ones(1).expand(2**40, 2**40),
    "repeat overflows": lambda: ones(4).repeat(2**62),
    "negative size": lambda: torch.zeros(-1),
    "negative stride": lambda: torch.empty_strided((3,), (-1,)),
    "range overflows": lambda: torch.arange(0, 1e30),
    "range runs backwards": lambda: torch.arange(3, 0),
    "range of bools": lambda: torch.arange(2, dtype=torch.bool),
    "negative steps": lambda: torch.linspace(0, 1, -1),
    "normal integers": lambda: torch.randn(3, dtype=torch.long),
    "empty interval": lambda: torch.randint(3, 3, (2,)),
    "interval too wide": lambda: torch.randint(300, (2,), dtype=torch.uint8),
    "probability above one": lambda: ones(3).bernoulli_(1.5),
    "more draws than categories": lambda: ones(3).multinomial(4),
    "permutation too long": lambda: torch.randperm(3000, dtype=torch.half),
}


@pytest.mark.parametrize("name", VALID)
def test_valid_programs_agree(name):
    agrees(VALID[name])


@pytest.mark.parametrize("name", INVALID)
def test_invalid_programs_raise_eagers_error(name):
    rejects(INVALID[name])


GRADIENTS = {
    "max": lambda x, value: x.max(),
    "median": lambda x, value: x.median(),
    "prod": lambda x, value: x.prod(),
    "prod along a dimension": lambda x, value: x.prod(1),
    "maximum": lambda x, value: torch.maximum(x, value),
    "fmin": lambda x, value: torch.fmin(x, value),
    "clamp": lambda x, value: x.clamp(value),
    "index_fill": lambda x, value: x.index_fill(0, x.detach().argmax(0)[0], value),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_whose_formulas_read_values(name):
    def program():
        x, value = (torch.rand(2, 3, 4) + 1).permute(2, 1, 0).requires_grad_(), ones().requires_grad_()
        result = GRADIENTS[name](x, value)
        return torch.autograd.grad(result, (x, value), torch.ones(result.shape), allow_unused=True)

    agrees(program)


def test_a_known_zero_changes_the_gradient_of_prod():
    def program():
        x = torch.arange(6.0).view(2, 3).t().requires_grad_()
        return torch.autograd.grad(x.prod(), x)

    agrees(program)


def test_checking_a_distribution_draws_from_no_visible_generator():
    def draw():
        torch.manual_seed(3)
        return torch.randint(1000, (4,), dtype=torch.int16).tolist()

    expected, state = draw(), torch.get_rng_state()
    with FakeTensorMode():
        assert draw() == expected
    assert torch.equal(torch.get_rng_state(), state)


def test_common_operators_do_not_load_the_compiler():
    program = """
import sys, torch, torch_fake
with torch_fake.FakeTensorMode():
    x = torch.randn(4, 6, requires_grad=True)
    y = torch.cat([x.half().float().exp(), x[torch.arange(4)].tril()]).masked_fill(torch.ones(6) > 0, 0)
    (y.cumsum(0).topk(2)[0].mean() + y[:, 1:].contiguous().var() + torch.stack([y, y]).abs().amax()).backward()
assert not {"torch._dynamo", "sympy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "program",
    [
        lambda: torch.ops.aten._foreach_copy([torch.ones(6)[2:], torch.ones(4)], [torch.ones(4)] * 2),
        lambda: torch.ones(1, 4).addbmm_(torch.ones(2, 3, 5), torch.ones(2, 5, 4)),
    ],
)
def test_results_that_keep_or_change_their_inputs_place(program):
    agrees(program)


@pytest.mark.parametrize(
    "program",
    [
        lambda: torch.ops.aten.unfold_backward(torch.ones(2, 3), [4], 0, 3, 0),
        lambda: torch.ops.aten.unfold_backward(torch.ones(2, 3), [4], 3, 3, 1),
        lambda: torch.ops.aten.binary_cross_entropy_backward(torch.ones(()), torch.ones(3), torch.ones(4)),
        lambda: torch.ops.aten.binary_cross_entropy_backward(torch.ones(()), torch.ones(3), torch.ones(3).double()),
        lambda: torch._foreach_powsum([torch.ones(3, dtype=torch.long)], 2),
    ],
)
def test_internal_kernels_refuse_as_in_eager(program):
    rejects(program)


@pytest.mark.skipif(not hasattr(torch.ops.aten, "shallow_copy_data_"), reason="newer versions of torch have it")
def test_a_shallow_copy_shares_its_sources_storage():
    def program():
        target, source = torch.ones(3), torch.zeros(2, 5)[1]
        return torch.ops.aten.shallow_copy_data_(target, source), source, target.tolist()

    agrees(program)


def test_a_known_tensor_of_packed_numbers_can_be_printed(mode):
    assert "float4_e2m1fn_x2[2]" in repr(torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2))
