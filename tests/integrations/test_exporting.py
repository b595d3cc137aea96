import contextlib

import pytest
import torch
from capped import within_caps
from torch import nn

from torch_fake import FakeTensorMode, UnsupportedFakeTensorException


@pytest.mark.parametrize("inside", [True, False])
def test_export_refuses_a_gpu_parameter_instead_of_aborting(inside):
    with FakeTensorMode() as mode:
        model, x = nn.Linear(2, 2).cuda(), torch.ones(2, device="cuda")

    def program():
        with mode if inside else contextlib.nullcontext():
            with pytest.raises(UnsupportedFakeTensorException, match=r"Use torch_fake\.trace"):
                torch.export.export(model, (x,))
            assert "linear" in str(torch.export.export(model.requires_grad_(False), (x,)).graph)

    within_caps(program, mebibytes=1024, cpu_seconds=30)


def test_another_mode_still_converts_a_view_of_a_gpu_parameter():
    with FakeTensorMode():
        row = nn.Linear(2, 3).cuda().weight[1]
    converted = FakeTensorMode().from_tensor(row)
    assert (converted.shape, converted._base.shape, converted.requires_grad) == ((2,), (3, 2), True)
