from torch import nn

from torch_fake import FakeTensorMode


def test_another_mode_still_converts_a_view_of_a_gpu_parameter():
    with FakeTensorMode():
        row = nn.Linear(2, 3).cuda().weight[1]
    converted = FakeTensorMode().from_tensor(row)
    assert (converted.shape, converted._base.shape, converted.requires_grad) == ((2,), (3, 2), True)
