"""Graphs, guards and `compile`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_fake.compiler.cache import reset as reset
    from torch_fake.compiler.graph.partition import forward_and_backward as forward_and_backward
    from torch_fake.compiler.jit.compiling import explain as explain
    from torch_fake.compiler.reports import BackendCompilerFailed as BackendCompilerFailed
    from torch_fake.compiler.reports import FailureRecord as FailureRecord
    from torch_fake.compiler.reports import UnsupportedFrameException as UnsupportedFrameException
    from torch_fake.compiler.reports import metrics as metrics
    from torch_fake.compiler.reports import register_code_hook as register_code_hook

# Names load on first use, so that `frames` can be imported and tested without torch.
_HOMES = {"reset": "cache", "explain": "jit.compiling", "forward_and_backward": "graph.partition"} | dict.fromkeys(
    ("BackendCompilerFailed", "FailureRecord", "UnsupportedFrameException", "metrics", "register_code_hook"), "reports"
)
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
