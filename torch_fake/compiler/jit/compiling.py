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
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    disable: bool = False,
    recompile_limit: int = 8,
) -> Any:
    """Compile a function or module when it is called, and again whenever something that it read has changed.

    Without a target this gives a decorator.

    Args:
        backend: a name that `torch.compile` knows, or `backend(gm, example_inputs)`, which gives a new `gm.forward`.
        dynamic: None makes symbols of the sizes and numbers that have changed, True of all sizes too, False of none.
        fullgraph: raise where the frame would otherwise have graph breaks.
        mode: one of Inductor's, such as "max-autotune". Any other backend gets it as a keyword.
        options: settings of Inductor, in place of `mode`. Any other backend gets them as a keyword.
        disable: give the target back as it is.
        recompile_limit: how many graphs one frame may have.
    """
    find_backend(backend, mode, options)
    if dynamic not in (None, True, False) or type(recompile_limit) is not int or recompile_limit < 0:
        raise ValueError(
            f"dynamic must be None or a bool and recompile_limit a count, not {dynamic!r}, {recompile_limit!r}"
        )
    chosen = Options(backend, dynamic, fullgraph, recompile_limit, mode, options)
    if target is None:
        return functools.partial(compile, **chosen._asdict(), disable=disable)
    if not callable(target):
        raise TypeError(f"compile takes a function or a module, not {type(target).__name__}")
    if disable:
        return target
    return (
        CompiledModule(target, Frame(chosen))
        if isinstance(target, Module)
        else compiled_function(target, Frame(chosen))
    )


def explain(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Call a function or module once with the "eager" backend, and tell what became a graph and what did not."""
    root = Frame(Options("eager", None, False, 8))
    root.call(target, args, kwargs)
    frames = [root, *(frame for owners in root.owners.values() for frame in owners)]
    frames += [segment for frame in frames for segment, _ in frame.segments.values()]
    entries = [entry for frame in frames for entry in frame.entries]
    return Explanation(
        [attempt for frame in frames for attempt in frame.attempts],
        [entry.graph for entry in entries if entry.graph is not None],
        [meaning for entry in entries for meaning in entry.guards.meanings()],
    )
