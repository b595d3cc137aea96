"""What users can see of compilation: errors, metrics, hooks, and records of failures."""

from __future__ import annotations

import collections
import dataclasses
import os
import pickle
from collections.abc import Callable
from types import CodeType
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import GraphModule
from torch.utils.hooks import RemovableHandle

from torch_fake._torch import pytree
from torch_fake.engine.diagnostics.errors import FakeTensorError

CodeHook = Callable[[CodeType | None, str], str | None]
_RECORD_VERSION = 1


class CompileError(FakeTensorError):
    record: FailureRecord


class UnsupportedFrameException(CompileError):
    """With `fullgraph=True`, the frame does something that a graph cannot hold."""


class BackendCompilerFailed(CompileError):
    """The backend raised the error that is this one's `__cause__`."""


@dataclasses.dataclass
class CompileMetrics:
    """One attempt to compile a frame."""

    id: str  # "2/1" is the second attempt for the third frame
    name: str
    outcome: Literal["compiled", "eager", "skipped", "failed"] = "failed"
    recompile_reason: str | None = None  # the guard that failed
    failure: str | None = None  # why there is no graph, with the user's line
    trace_seconds: float = 0.0
    backend_seconds: float = 0.0
    guard_seconds: float = 0.0
    op_count: int = 0
    guard_count: int = 0


@dataclasses.dataclass
class Explanation:
    attempts: list[CompileMetrics]
    graphs: list[GraphModule]
    guards: list[str]

    @property
    def graph_count(self) -> int:
        return len(self.graphs)

    @property
    def op_count(self) -> int:
        return sum(attempt.op_count for attempt in self.attempts)

    @property
    def break_reasons(self) -> list[str]:
        return [f"{attempt.name}: {attempt.failure}" for attempt in self.attempts if attempt.outcome == "eager"]

    def __str__(self) -> str:
        counts = f"graphs: {self.graph_count}, operators: {self.op_count}, guards: {len(self.guards)}"
        return "\n".join([f"{counts}, frames with breaks: {len(self.break_reasons)}", *self.break_reasons])


history: collections.deque[CompileMetrics] = collections.deque(maxlen=1000)
code_hooks: collections.OrderedDict[int, CodeHook] = collections.OrderedDict()


def metrics() -> list[CompileMetrics]:
    """The last thousand attempts since `reset()`, oldest first."""
    return list(history)


def register_code_hook(hook: CodeHook) -> RemovableHandle:
    """`hook(code, source)` gets the frame's own code and the source that will replace it, and may return other source.

    The source defines `compiled_frame`, which calls `graph` and makes the result from its outputs.
    """
    handle = RemovableHandle(code_hooks)
    code_hooks[handle.id] = hook
    return handle


@dataclasses.dataclass(frozen=True)
class _TensorSpec:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    def make(self) -> torch.Tensor:
        tensor = torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)
        return tensor.requires_grad_(self.requires_grad)


def _without_data(tensor: torch.Tensor) -> Any:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return tensor
    return _TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad)


class FailureRecord(NamedTuple):
    """A failed compile: the function or module, and its arguments with only the metadata of their tensors."""

    target: Any
    arguments: Any
    options: Any
    symbolic_dimensions: dict[str, list[int]]
    grad_mode: bool

    @staticmethod
    def of(target: Any, args: Any, kwargs: Any, options: Any, dimensions: dict[str, list[int]]) -> FailureRecord:
        specs: dict[int, Any] = {}  # a tensor that is passed twice stays one

        def spec_of(tensor: torch.Tensor) -> Any:
            return specs.setdefault(id(tensor), _without_data(tensor))

        arguments = pytree.tree_map_only(torch.Tensor, spec_of, (args, kwargs))
        return FailureRecord(target, arguments, options, dimensions, torch.is_grad_enabled())

    def replay(self, backend: Any = None) -> CompileMetrics:
        """Compile again, with the same backend or another, and raise as before. The frame itself does not run."""
        from torch_fake.compiler.cache import replay

        made: dict[int, torch.Tensor] = {}
        args, kwargs = pytree.tree_map_only(
            _TensorSpec, lambda spec: made.setdefault(id(spec), spec.make()), self.arguments
        )
        options = self.options if backend is None else self.options._replace(backend=backend)
        with torch.set_grad_enabled(self.grad_mode):
            return replay(self.target, args, kwargs, options, self.symbolic_dimensions)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a pickle, so functions and classes go by their importable names."""
        data = pickle.dumps((_RECORD_VERSION, tuple(self)))
        with open(path, "wb") as file:
            file.write(data)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> FailureRecord:
        """Like any pickle, the file can run code: load only your own."""
        with open(path, "rb") as file:
            stored = pickle.load(file)
        if type(stored) is not tuple or stored[:1] != (_RECORD_VERSION,):
            raise ValueError(f"{path} is not a failure record of version {_RECORD_VERSION}")
        return FailureRecord(*stored[1])
