"""`compile` and `explain`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from torch_fake.compiler.cache import Frame, Options
from torch_fake.compiler.jit.backends import Backend, find_backend
from torch_fake.compiler.jit.wrappers import CompiledModule, compiled_function
from torch_fake.compiler.reports import Explanation


def compile(
    target: Callable[..., Any] | None = None,
    /,
    *,
    backend: str | Backend = "inductor",
    dynamic: bool | None = None,
    fullgraph: bool = False,
    recompile_limit: int = 8,
) -> Any:
    """Compile a function or module when it is called, and again whenever something that it read has changed.

    Without a target this gives a decorator.

    Args:
        backend: "eager", "inductor", or `backend(gm, example_inputs)`, which returns a function like `gm.forward`.
        dynamic: None makes symbols of the sizes that have changed between calls, True of all, and False of none.
        fullgraph: raise where the frame would otherwise run eagerly.
        recompile_limit: how many graphs one frame may have.
    """
    find_backend(backend)
    if dynamic not in (None, True, False) or type(recompile_limit) is not int or recompile_limit < 0:
        raise ValueError(
            f"dynamic must be None or a bool and recompile_limit a count, not {dynamic!r}, {recompile_limit!r}"
        )
    options = Options(backend, dynamic, fullgraph, recompile_limit)
    if target is None:
        return functools.partial(compile, **options._asdict())
    if not callable(target):
        raise TypeError(f"compile takes a function or a module, not {type(target).__name__}")
    return (
        CompiledModule(target, Frame(options))
        if isinstance(target, Module)
        else compiled_function(target, Frame(options))
    )


def explain(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Call a function or module once with the "eager" backend, and tell what became a graph and what did not."""
    root = Frame(Options("eager", None, False, 8))
    root.call(target, args, kwargs)
    frames = [root, *(frame for owners in root.owners.values() for frame in owners)]
    entries = [entry for frame in frames for entry in frame.entries]
    return Explanation(
        [attempt for frame in frames for attempt in frame.attempts],
        [entry.graph for entry in entries if entry.graph is not None],
        [meaning for entry in entries for meaning in entry.guards.meanings()],
    )
