"""What fakes keep when they leave an op's reach: in a pickle, in a Python list, and in another object's buffer."""

import io
import math
import pickle

import pytest
import torch

from torch_fake import DataDependentOutputException, FakeTensorMode, UnsupportedFakeTensorException
from torch_fake.engine import pickling
from torch_fake.engine.parts.contents import Contents
from torch_fake.engine.values.finiteness import assume_healthy


def healthy_mode():
    mode = FakeTensorMode()
    assume_healthy(mode)
    return mode


def torch_save(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "save, load", [(pickle.dumps, pickle.loads), (torch_save, lambda data: torch.load(io.BytesIO(data)))]
)
def test_an_infinity_that_the_program_wrote_survives_saving(save, load, device):
    with healthy_mode():
        clean, masked = torch.randn(2, 100, 100, device=device).unbind()
        saved = save([clean.clone(), masked.masked_fill(masked > 0, -math.inf), torch.full((3,), math.nan)])
    with healthy_mode():
        clean, masked, known = load(saved)
        assert clean.isfinite().all()
        assert not masked.isnan().any() and not masked.isposinf().any()
        with pytest.raises(DataDependentOutputException):
            bool(masked.isinf().any())
        assert known.isnan().all()


def test_a_storage_of_format_1_loads_with_no_flags():
    with FakeTensorMode():
        storage = pickling.rebuild_fake_storage(1, 8, "cpu", (7).to_bytes(8, "little"), torch.int64)
        assert storage.contents.special == 0
        assert torch.empty(0, dtype=torch.int64).set_(storage).tolist() == [7]


def test_contents_declares_every_attribute_that_a_run_sets():
    with healthy_mode():
        mask = torch.full((3,), -math.inf)
        scores = torch.empty(3) + mask
    assert scores._contents.special
    assert {*vars(mask._contents), *vars(scores._contents)} <= Contents.__annotations__.keys() | vars(Contents).keys()


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_list_of_fakes_outside_their_mode_is_refused_with_a_remedy(shape):
    with FakeTensorMode() as mode:
        fake = torch.ones(shape, device="cuda")
    with pytest.raises(TypeError, match=r"(?s)test_saved_flags_and_buffers.py.*enter their mode first"):
        torch.tensor([fake])
    expected = torch.tensor([torch.ones(shape)]).tolist()
    with mode:
        assert torch.tensor([fake]).tolist() == expected


def test_a_copy_into_a_buffer_reaches_it_where_real_tensors_are_allowed():
    buffer = bytearray(4)
    with FakeTensorMode(allow_non_fake_inputs=True):
        tensor = torch.frombuffer(buffer, dtype=torch.uint8)
        tensor.copy_(torch.arange(4))
        assert list(buffer) == [0, 1, 2, 3] and tensor.sum().item() == 6
        with pytest.warns(UserWarning, match="unknown values were written"):
            tensor.copy_(torch.empty(4))


def test_a_copy_into_a_buffer_is_otherwise_refused():
    with FakeTensorMode(), pytest.raises(UnsupportedFakeTensorException, match="allow_non_fake_inputs"):
        torch.frombuffer(bytearray(4), dtype=torch.uint8).copy_(torch.arange(4))
