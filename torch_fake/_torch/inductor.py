"""The way into Inductor. Importing this takes seconds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._guards import TracingContext, tracing
from torch._inductor.compile_fx import compile_fx
from torch._subclasses.fake_tensor import FakeTensorMode

TorchFakeMode = FakeTensorMode


def compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[Any], mode: TorchFakeMode) -> Any:
    with tracing(TracingContext(mode)), torch._functorch.config.patch(enable_autograd_cache=False):
        return compile_fx(graph, inputs)
