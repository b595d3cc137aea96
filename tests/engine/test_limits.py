"""Each limit in docs/limits.md, at its real value, in a process that may take little memory and time."""

import pickle

import pytest
import torch
from capped import within_caps

from torch_fake import DataDependentOutputException, FakeTensorMode, UnsupportedOperatorException

HUGE = 2**40


@torch.library.custom_op("limits::tile", mutates_args=())
def tile(x: torch.Tensor, copies: int) -> torch.Tensor:
    return x.repeat(copies)


def chain(length, size):
    x = torch.arange(float(size))
    for _ in range(length):
        x = x + 1
    return x


UNKNOWN, TOO_MANY = (DataDependentOutputException, "needs a value"), (DataDependentOutputException, "16,777,216 values")
TOO_LARGE = (UnsupportedOperatorException, "(?s)over the 16,777,216 allowed.*register_rule")
REFUSED = {
    "a range past the limit": (lambda: torch.arange(2**24 + 1)[0].item(), UNKNOWN),
    "a huge range": (lambda: torch.arange(HUGE)[0].item(), UNKNOWN),
    "a huge shuffle": (lambda: torch.randperm(HUGE)[0].item(), UNKNOWN),
    "a huge outer product": (lambda: torch.outer(torch.arange(2**20), torch.arange(2**20)).sum().item(), UNKNOWN),
    "a huge count of bins": (lambda: torch.tensor([HUGE]).bincount()[0].item(), UNKNOWN),
    "a huge repetition": (lambda: torch.tensor([1, HUGE]).repeat_interleave(2**30)[0].item(), UNKNOWN),
    "a write into a huge fill": (lambda: torch.zeros(HUGE).index_fill_(0, torch.tensor([1]), 1)[0].item(), UNKNOWN),
    "tolist": (lambda: torch.zeros(HUGE).tolist(), TOO_MANY),
    "tolist of an expanded range": (lambda: torch.arange(3).expand(HUGE, 3).tolist(), TOO_MANY),
    "numpy": (lambda: torch.zeros(HUGE).numpy(), TOO_MANY),
    "a storage's bytes": (lambda: torch.zeros(HUGE).untyped_storage().tolist(), UNKNOWN),
    "apply_": (lambda: torch.zeros(HUGE).apply_(abs), TOO_MANY),
    "a long chain of large tensors": (lambda: chain(257, 2**24)[0].item(), UNKNOWN),
    "the fallback's inputs": (lambda: tile(torch.empty(HUGE), 1), TOO_LARGE),
    "the fallback's outputs": (lambda: tile(torch.empty(4), HUGE), TOO_LARGE),
    "GPUs": (lambda: FakeTensorMode(gpu_count=128), (ValueError, "from 0 to 127")),
}


@pytest.mark.parametrize("name", REFUSED)
def test_past_a_limit_the_refusal_is_quick_and_clear(mode, name):
    program, (error, message) = REFUSED[name]

    def refused():
        with pytest.raises(error, match=message):
            program()

    within_caps(refused, mebibytes=64, cpu_seconds=5)


def test_huge_uniform_fills_cost_nothing(mode):
    def use():
        ones = torch.ones(HUGE, dtype=torch.long)
        assert ((ones * 3).sum().item(), ones.nonzero().shape, ones.constant.numel()) == (3 * HUGE, (HUGE, 1), HUGE)
        assert pickle.loads(pickle.dumps(ones))[-1].item() == 1
        assert torch.empty(2, 5)[ones].shape == (HUGE, 5)  # too many indices to look at

    within_caps(use, mebibytes=64, cpu_seconds=5)


def test_held_values_stay_within_their_budget_and_the_oldest_go_first(mode):
    def read_twelve_of_64_mebibytes():
        ramps = [torch.arange(2**24, dtype=torch.int32) for _ in range(12)]
        assert [ramp[5].item() for ramp in ramps] == [5] * 12
        assert [ramp[5].constant is not None for ramp in ramps] == [False] * 8 + [True] * 4

    within_caps(read_twelve_of_64_mebibytes, mebibytes=256 + 64 + 32)


def test_a_chain_within_the_limit_is_computed_without_holding_its_links(mode):
    def read():
        assert chain(255, 2**20)[1].item() == 256

    within_caps(read, mebibytes=64)
