"""What was taken on trust is named in the report."""

import pytest
import torch

import torch_fake

above = torch.library.custom_op("unproven::above", lambda x: x[x > 1e6], mutates_args=(), schema="(Tensor x) -> Tensor")


def notes_of(program):
    with torch_fake.profile(torch_fake.FakeTensorMode(gpu="t4")) as profile:
        program()
    return " ".join(profile.report().notes)


def test_sizes_from_the_fallback():
    assert "sizes that unproven.above.default gives" in notes_of(lambda: above(torch.randn(4)))


def test_indices_that_are_too_many_to_check():
    def look_up(count):
        return lambda: torch.randn(4)[torch.zeros(count, dtype=torch.long)]

    assert "are in range" in notes_of(look_up(2**21)) and not notes_of(look_up(2**10))


@pytest.mark.parametrize("benchmark_is_on", [False, True])
def test_cudnns_search_for_algorithms(benchmark_is_on):
    def convolve():
        with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark_is_on):
            torch.nn.Conv2d(3, 8, 3, device="cuda")(torch.randn(1, 3, 8, 8, device="cuda"))

    assert ("cudnn.benchmark" in notes_of(convolve)) == benchmark_is_on
