"""A single unknown index, as in `scores[scores.argmax()]`."""

import pytest
import torch

from torch_fake import DataDependentOutputException


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_it_gives_a_view_whose_values_are_unknown(run, device):
    ran = run(f"""
        import torch
        scores = torch.randn(4, 6, device="{device}", requires_grad=True)
        best = scores[0].argmax()
        column = scores[:, best]
        column.sum().backward()
        print(tuple(column.shape), column.stride(), column._base is scores, tuple(scores.grad.shape))
        table, counts = torch.arange(6, device="{device}"), torch.zeros(6, device="{device}")
        counts[best] += 1
        single = torch.empty(1, device="{device}")
        single[best] = 1
        print(table[best].constant, counts.constant, single.constant)
    """)
    assert ran.out.splitlines() == ["(4,) (6,) True (4, 6)", "None None None"]
    assert "a single unknown index is in range" in ran.err


def test_a_slice_still_needs_its_bounds(run):
    source = "import torch\nscores = torch.randn(6, 6, device='cuda')\nbest = scores.argmax()\nscores[best, :best]"
    assert "--assume train.py:4=" in run(source, status=1).err


def test_a_plain_mode_does_not_assume_it(mode):
    scores = torch.randn(6, device="cuda")
    with pytest.raises(DataDependentOutputException):
        scores[scores.argmax()]
