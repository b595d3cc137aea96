"""Two adjustments to FSDP, which otherwise runs as it is."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from torch_fake.engine.patches import replaces, when_imported


class _Shards:
    """FSDP2 cuts each parameter into a view for every rank, and looks at two. At scale that is most of a run."""

    def __init__(self, tensor: Tensor, num_chunks: int, dim: int) -> None:
        self._tensor, self._dim = tensor, dim
        self._size = -(-tensor.shape[dim] // num_chunks)

    def __getitem__(self, rank: int) -> Tensor:
        start, length = rank * self._size, self._tensor.shape[self._dim]
        if length and start >= length:
            return self._tensor.new_empty(0)
        return self._tensor.narrow(self._dim, start, min(self._size, length - start))


@when_imported("torch.distributed.fsdp._fully_shard._fsdp_param")
def _cut_shards_on_demand(module: ModuleType) -> None:
    @replaces(module, "_chunk_with_empty")
    def chunk(original: Callable[..., Any], *args: Any, **kwargs: Any) -> _Shards:
        return _Shards(*args, **kwargs)


@when_imported("torch.distributed.fsdp._common_utils")
def _let_streams_be_recorded(module: ModuleType) -> None:
    """The first FSDP switches dispatch off around `record_stream`."""
    replaces(module, "no_dispatch")(lambda original: contextlib.nullcontext())
