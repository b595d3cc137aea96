"""Errors that depend on values: with known values, a fake run raises exactly when a real one does."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from torch_fake import FakeTensorMode

# Each takes a tensor of shape [3, 4] and two indices.
PROGRAMS = {
    "index": lambda x, i: x[i],
    "index of the second dimension": lambda x, i: x[:, i],
    "two indices": lambda x, i: x[i.new_zeros(2), i],
    "index_put_": lambda x, i: x.index_put_((i,), x[0].clone()),
    "accumulating index_put": lambda x, i: x.index_put((i,), x[0], accumulate=True),
    "assignment": lambda x, i: x.__setitem__((slice(None), i), 1),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_select of columns": lambda x, i: x.index_select(-1, i),
    "index_select of a vector": lambda x, i: x[0].index_select(0, i),
    "index_select, out": lambda x, i: torch.index_select(x, 0, i, out=x.new_empty(0)),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_add_ of columns": lambda x, i: x.index_add_(1, i, x[:, :2].clone()),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x[:2], "amax"),
    "index_fill": lambda x, i: x.index_fill(1, i, 0),
    "gather": lambda x, i: x.gather(1, i[None]),
    "gather of rows": lambda x, i: x.gather(0, i[:, None].expand(2, 4)),
    "scatter": lambda x, i: x.scatter(0, i[None], 1.0),
    "scatter_add_": lambda x, i: x.scatter_add_(1, i[None], x.clone()),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[None], x, "sum"),
    "take": lambda x, i: x.take(i * 3),
    "put_": lambda x, i: x.put_(i * 3, x[0, :2].clone()),
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i, ignore_index=-2),
    "cross_entropy of images": lambda x, i: F.cross_entropy(x[:2].t()[None, :, None], i[None, None], ignore_index=5),
    "binary_cross_entropy": lambda x, i: F.binary_cross_entropy(x[0, :2].sigmoid(), i / 3),
    "masked_scatter": lambda x, i: x[:, :2].masked_scatter(i > 0, x[0]),
    "floor_divide": lambda x, i: x[:, :2].long() // i,
    "remainder of a number": lambda x, i: 7 % i,
    "fmod_": lambda x, i: x[0, :2].long().fmod_(i),
    "truncating div": lambda x, i: torch.div(i + 1, i, rounding_mode="trunc"),
    "true division": lambda x, i: i / i,
    "division of floats": lambda x, i: x[:, :2] // i,
}


def outcome(program, indices, device="cpu"):
    try:
        program(torch.randn(3, 4, device=device), torch.tensor(indices, device=device))
    except (IndexError, RuntimeError) as error:
        return type(error)
    return None


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", PROGRAMS)
def test_known_values_raise_what_real_ones_do(name):
    mode = FakeTensorMode()  # shared, so that all but the first call are cache hits

    @given(st.lists(st.integers(-5, 5), min_size=2, max_size=2))
    def compare(indices):
        expected = outcome(PROGRAMS[name], indices)
        with mode:
            assert outcome(PROGRAMS[name], indices) is expected

    compare()


def test_cuda_asserts_on_an_index_and_lets_a_zero_divisor_pass(mode):
    assert outcome(PROGRAMS["gather"], [0, 4], "cuda") is torch.AcceleratorError
    assert outcome(PROGRAMS["gather"], [0, 3], "cuda") is None
    assert outcome(PROGRAMS["floor_divide"], [0, 3], "cuda") is None


def test_a_hit_names_the_call_and_writes_nothing(mode):
    x = torch.zeros(3)
    x[torch.tensor([1])] = 1
    with pytest.raises(IndexError, match=r"(?s)index 3 is out of bounds .* size 3.*x\[torch.tensor.*aten.index_"):
        x[torch.tensor([3])] = 2
    assert x.tolist() == [0, 1, 0]


def test_a_write_to_the_indices_is_seen(mode):
    x, indices = torch.zeros(3), torch.tensor([0, 1])
    x[indices]
    indices[1] = 9
    with pytest.raises(IndexError):
        x[indices]


def test_sizes_that_are_symbols_stay_symbols(mode):
    x = torch.empty(mode.symint("batch", 4), 3)
    with pytest.raises(IndexError):
        x[:, torch.tensor([3])]
    assert str(x[:, torch.tensor([2])].shape[0]) == "batch"


def test_resizing_a_filled_out_tensor_warns_every_time(mode):
    for _ in range(2):
        with pytest.warns(UserWarning, match="was resized"):
            torch.add(torch.ones(3), 1, out=torch.ones(2))
