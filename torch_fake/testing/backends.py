"""Backends that count and record what they are given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from torch_fake.compiler.graph.graphs import count_operators
from torch_fake.compiler.graph.partition import forward_and_backward
from torch_fake.compiler.jit.backends import Backend, find_backend


class CompileCounter:
    """Runs graphs as they are, and counts them and their operators."""

    def __init__(self) -> None:
        self.frame_count = self.op_count = 0

    def __call__(self, graph: GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
        self.frame_count += 1
        self.op_count += count_operators(graph.graph)
        return graph.forward

    def clear(self) -> None:
        self.frame_count = self.op_count = 0


class CompileCounterWithBackend(CompileCounter):
    """Counts and keeps graphs, and hands them on to another backend."""

    def __init__(self, backend: str | Backend) -> None:
        super().__init__()
        self.backend = backend
        self.graphs: list[GraphModule] = []
        self._compile = find_backend(backend)

    def __call__(self, graph: GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
        super().__call__(graph, example_inputs)
        self.graphs.append(graph)
        return self._compile(graph, example_inputs)

    def clear(self) -> None:
        super().clear()
        self.graphs = []


class EagerAndRecordGraphs:
    """Runs graphs as they are, and keeps them."""

    def __init__(self) -> None:
        self.graphs: list[GraphModule] = []

    def __call__(self, graph: GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
        self.graphs.append(graph)
        return graph.forward


class AotEagerAndRecordGraphs(EagerAndRecordGraphs):
    """Also keeps each graph's forward and backward halves. One that needs no gradient has only a forward half.

    A forward graph returns the outputs and then what it saves. Its backward graph takes what was saved, and then a
    gradient for each output that requires one. It returns a gradient, or None, for each input.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fw_graphs: list[GraphModule] = []
        self.bw_graphs: list[GraphModule] = []

    def __call__(self, graph: GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
        forward, backward = forward_and_backward(graph)
        self.fw_graphs.append(forward)
        self.bw_graphs += [] if backward is None else [backward]
        return super().__call__(graph, example_inputs)
