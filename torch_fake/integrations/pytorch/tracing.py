"""What `trace` and `compile` need from torch beyond its function and dispatch modes."""

from typing import Any

import torch

from torch_fake._torch.compiler import FunctionBase
from torch_fake.compiler.graph.current import apply_in_session, is_compiling
from torch_fake.patching import patch, ways


@patch(FunctionBase, "apply", way=ways.value, why="no mode sees the call of an autograd.Function")
def _apply(original: Any) -> Any:
    return classmethod(apply_in_session)


patch(torch.compiler, "is_compiling", why="libraries leave out their checks of data under a tracer")(is_compiling)
