"""CUDA initialises lazily, and libraries choose a GPU only while it has not."""

import pytest
import torch

USES = {
    "init": lambda: torch.cuda.init(),
    "tensor": lambda: torch.ones(2, device="cuda"),
    "set_device": lambda: torch.cuda.set_device(1),
    "current_device": lambda: torch.cuda.current_device(),
}


@pytest.mark.parametrize("use", USES)
def test_the_first_use_initializes(mode, use):
    assert torch.cuda.is_available() and torch.cuda.device_count() and not torch.cuda.is_initialized()
    USES[use]()
    assert torch.cuda.is_initialized()


def test_seeding_does_not_initialize_and_still_takes_effect(mode):
    queued = len(torch.cuda._queued_calls), torch.cuda._lazy_seed_tracker.get_calls()
    torch.cuda.manual_seed(7)
    assert not torch.cuda.is_initialized()
    assert torch.cuda.initial_seed() == 7
    assert queued == (len(torch.cuda._queued_calls), torch.cuda._lazy_seed_tracker.get_calls())
