"""The backends that go by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

Backend = Callable[[GraphModule, list[Tensor]], Callable[..., Sequence[Any]]]


def eager(graph: GraphModule, example_inputs: list[Tensor]) -> Callable[..., Sequence[Any]]:
    return graph.forward


def inductor(graph: GraphModule, example_inputs: list[Tensor]) -> Callable[..., Sequence[Any]]:
    from torch_fake.compiler.inductor_bridge import compile_with_inductor

    return compile_with_inductor(graph, example_inputs)


_BY_NAME = {"eager": eager, "inductor": inductor}


def find_backend(backend: str | Backend) -> Backend:
    if callable(backend):
        return backend
    if not isinstance(backend, str) or backend not in _BY_NAME:
        raise ValueError(f"backend must be one of {list(_BY_NAME)} or a function (gm, example_inputs), not {backend!r}")
    return _BY_NAME[backend]
