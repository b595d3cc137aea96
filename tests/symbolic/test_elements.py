import pytest
import torch
from symbolic.substitution import value_at
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch_fake import FakeTensorMode


def positions(batch, seq):
    return torch.arange(seq)[None].expand(batch, -1) + 3


def restarts(batch, seq):
    """How transformers looks for packed sequences."""
    ids = positions(batch, seq)
    return (torch.diff(ids, prepend=ids[:, :1] - 1) != 1).cumsum(-1)[:, -1].sum()


def written(batch, seq):
    ids = torch.arange(seq)
    ids[1:].mul_(2)
    return ids[-1]


KNOWN = {
    "mask": lambda batch, seq: torch.ones(batch, seq).bool().all().long(),
    "count": lambda batch, seq: torch.ones(batch, seq, dtype=torch.long)[:, 1:].sum(),
    "last": lambda batch, seq: positions(batch, seq)[-1, -1],
    "transposed": lambda batch, seq: (positions(batch, seq) * 2 - torch.arange(batch)[:, None]).t()[1, -1],
    "largest": lambda batch, seq: (5 - positions(batch, seq)).amax(1).min(),
    "sum": lambda batch, seq: torch.arange(2, seq + 2).sum(),
    "cumulative": lambda batch, seq: torch.ones(batch, seq, dtype=torch.long).cumsum(1)[0, -1],
    "fill": lambda batch, seq: torch.full((batch,), seq)[0],
    "restarts": restarts,
}
UNKNOWN = {
    "written": written,
    "flattened": lambda batch, seq: positions(batch, seq).flatten()[3],
    "joined": lambda batch, seq: torch.cat([torch.arange(seq), torch.arange(seq)])[-1],
    "middle": lambda batch, seq: (torch.arange(seq) != 2).all().long(),
    "squares": lambda batch, seq: ((torch.arange(seq) - 2) * (2 - torch.arange(seq))).max(),
}


def read(program):
    with FakeTensorMode() as mode:
        return mode, program(mode.symint("batch", 2), mode.symint("seq", 5)).item()


@pytest.mark.parametrize("name", KNOWN)
def test_numbers_that_follow_from_sizes(name):
    mode, number = read(KNOWN[name])
    for sizes in ({"batch": 2, "seq": 5}, {"batch": 7, "seq": 3}, {"batch": 3, "seq": 11}):
        assert not mode.broken_guards(**sizes) and value_at(number, sizes) == KNOWN[name](**sizes).item()


@pytest.mark.parametrize("name", UNKNOWN)
def test_anything_else_is_unknown(name):
    assert free_unbacked_symbols(read(UNKNOWN[name])[1])


def test_a_branch_on_positions_is_guarded(mode):
    assert (torch.arange(mode.symint("seq", 5)) < 512).all()
    assert mode.broken_guards(seq=513) and not mode.broken_guards(seq=512)


def test_layer_drop_at_a_rate_of_zero_needs_no_draw(mode):
    mode.symint("batch", 4)
    assert not torch.rand([]) < 0.0
    for unknown in (torch.rand([]) < 0.1, torch.rand([]) - 1 < 0.0, torch.rand([]).sub_(1) < 0.0):
        with pytest.raises(RuntimeError, match="depends on values"):
            bool(unknown)
