"""DTensor and the results of functional collectives hold fakes, and are read and indexed as fakes are."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from torch_fake.cuda.carrier.indexing import with_tensors
from torch_fake.engine import patches
from torch_fake.engine.patches import when_imported
from torch_fake.engine.tensors.host_reads import read_wrapper
from torch_fake.engine.tensors.tensor import FakeTensor


def _index(original: Any, tensor: Any, index: Any, *value: Any) -> Any:
    local = tensor._local_tensor
    return original(tensor, with_tensors(index, local) if isinstance(local, FakeTensor) else index, *value)


@when_imported("torch.distributed.tensor._api")
def _adapt_dtensor(module: ModuleType) -> None:
    kind = module.DTensor
    patches.replaces(kind, "item", "__float__")(read_wrapper)
    # Not `__getitem__`: C would take DTensors for sequences for the rest of the process.
    patches.replaces(kind, "__setitem__")(_index)


@when_imported("torch.distributed._functional_collectives")
def _adapt_collectives(module: ModuleType) -> None:
    patches.replaces(module.AsyncCollectiveTensor, "item", "__float__")(read_wrapper)
