"""What one call of a collective moves, and among which ranks, in plain numbers."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import torch

from torch_fake._torch.distributed import Exchange
from torch_fake.costs.sizes import concrete

_USUAL_GPUS_PER_NODE = 8


class Message(NamedTuple):
    kind: str  # one of `timing.COLLECTIVES`
    dtype: torch.dtype
    elements_in: int
    elements_out: int
    nbytes: int  # the whole buffer: the output of an all_gather, the input of a reduce_scatter
    group_name: str
    ranks: tuple[int, ...]

    @classmethod
    def of(cls, exchange: Exchange) -> Message:
        """A send or a receive has one side, which the profiler gives as both."""
        kind, group, sent, received = exchange
        sides = sent or received, received or sent
        elements_in, elements_out = (sum(concrete(tensor.numel()) for tensor in side) for side in sides)
        dtype = sides[1][0].dtype if sides[1] else torch.uint8
        return cls(kind, dtype, elements_in, elements_out, concrete(exchange.nbytes), group.group_name, _ranks(group))

    @property
    def nodes(self) -> int:
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE") or _USUAL_GPUS_PER_NODE)
        return len({rank // per_node for rank in self.ranks})


def _ranks(group: Any) -> tuple[int, ...]:
    try:
        return tuple(torch.distributed.get_process_group_ranks(group))
    except (KeyError, ValueError):  # a group that was made by hand
        return tuple(range(group.size()))
