"""DTensor and the results of functional collectives hold fakes, and are read and indexed as fakes are."""

from __future__ import annotations

from typing import Any

from torch_fake.cuda.carrier.indexing import with_tensors
from torch_fake.engine.tensors.host_reads import read_wrapper
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.patching import patch

_DTENSOR = "torch.distributed.tensor._api:DTensor"

for _wrapper in _DTENSOR, "torch.distributed._functional_collectives:AsyncCollectiveTensor":
    patch(_wrapper, "item", "__float__", why="C++ cannot return an unknown number")(read_wrapper)


# Not `__getitem__`: C would take DTensors for sequences for the rest of the process.
@patch(_DTENSOR, "__setitem__", why="C++ would put a list of indices on the carrier device")
def _index(original: Any, tensor: Any, index: Any, *value: Any) -> Any:
    local = tensor._local_tensor
    return original(tensor, with_tensors(index, local) if isinstance(local, FakeTensor) else index, *value)
