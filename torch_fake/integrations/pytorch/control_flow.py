"""`torch.cond` and `while_loop`. Eager sends them through Dynamo; in a mode they run directly."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_fake._torch.classes import HigherOrderOperator
from torch_fake._torch.dispatcher import without_our_keys
from torch_fake._torch.flex import has_other_dispatch_modes
from torch_fake._torch.pytree import tree_flatten, tree_unflatten
from torch_fake.engine.arguments import tensors_in
from torch_fake.engine.diagnostics.errors import (
    DynamicOutputShapeException,
    UnsupportedOperatorException,
    describe,
    explain,
)
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.mode import FakeTensorMode
from torch_fake.patching import patch, ways

Function = Callable[..., Any]


def _truth(predicate: Any) -> bool | None:
    """None if it is not known."""
    if isinstance(predicate, FakeTensor):
        return None if predicate.constant is None else bool(predicate)
    if isinstance(predicate, torch.SymBool):
        return None  # both ways, so that no guard is added
    return None if isinstance(predicate, Tensor) else bool(predicate)


def _either(name: str, predicate: Any, first: Any, second: Any) -> Any:
    """One of two results that must look alike. Gradients reach both."""
    (firsts, structure), (seconds, other_structure) = tree_flatten(first), tree_flatten(second)
    if structure != other_structure or any(_kind(a) != _kind(b) for a, b in zip(firsts, seconds, strict=True)):
        problem = f"the two sides of {name} must give tensors of the same dtype, device and number of dimensions."
        raise RuntimeError(explain(problem, f"{describe(firsts)} against {describe(seconds)}"))
    pairs = list(zip(firsts, seconds, strict=True))
    if any(a.shape != b.shape if isinstance(a, Tensor) else a != b for a, b in pairs):
        problem = f"a size or number from {name} depends on a value that fake tensors do not have."
        remedy = "Make both sides give the same shapes, or branch in Python and say which way with --assume."
        raise DynamicOutputShapeException(explain(problem, f"{describe(firsts)} against {describe(seconds)}", remedy))
    choice = predicate.reshape(()).bool() if isinstance(predicate, Tensor) else torch.empty((), dtype=torch.bool)
    chosen = [torch.where(choice.to(a.device), a, b) if isinstance(a, Tensor) else a for a, b in pairs]
    return tree_unflatten(chosen, structure)


def _kind(value: Any) -> Any:
    return (value.dtype, value.device, value.dim()) if isinstance(value, Tensor) else isinstance(value, Tensor)


def cond(predicate: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    truth = _truth(predicate)
    if truth is None:
        return _either("torch.cond", predicate, if_true(*operands), if_false(*operands))
    return (if_true if truth else if_false)(*operands)


def while_loop(test: Function, body: Function, carried: Sequence[Any], extra: Sequence[Any], **_: Any) -> Any:
    """Runs for as long as the test is known. Then one more round shows that the shapes do not change."""
    carried = tuple(value.clone() if isinstance(value, Tensor) else value for value in carried)
    while truth := _truth(predicate := test(*carried, *extra)):
        carried = tuple(body(*carried, *extra))
    if truth is None:
        return _either("while_loop", predicate, tuple(body(*carried, *extra)), carried)
    return carried


def _run_directly(owner: str, name: str, answer: Function) -> None:
    """`owner` is the class of `torch.ops.higher_order.<name>`."""

    def below_other_modes(mode: FakeTensorMode, *args: Any, **kwargs: Any) -> Any:
        with mode.intercepting():
            return answer(*args, **kwargs)

    @patch(owner, way=ways.once, why="the operator needs a rule for this mode")
    def register(kind: type) -> None:
        getattr(torch.ops.higher_order, name).py_impl(FakeTensorMode)(below_other_modes)

    @patch(owner, "__call__", why="its own autograd support traces both branches with torch's fakes")
    def call(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        # A tracer or counter above the mode has to see the operator itself.
        return original(self, *args, **kwargs) if has_other_dispatch_modes() else answer(*args, **kwargs)


_run_directly("torch._higher_order_ops.cond:CondOp", "cond", cond)
_run_directly("torch._higher_order_ops.while_loop:WhileLoopOp", "while_loop", while_loop)


@patch(HigherOrderOperator, "__call__", why="dispatch in Python has no fallthrough for our dispatch keys")
def _dispatch(original: Function, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if op.name() == "custom_function_call":  # an autograd.Function under vmap or grad, which ends as plain ops
        return original(op, *args, **kwargs)
    if FakeTensorMode not in op.python_key_table:
        problem = f"the higher-order operator {op.name()} has no rule; only cond and while_loop do."
        raise UnsupportedOperatorException(explain(problem, describe(tensors_in(args)), "Write it with plain ops."))
    with without_our_keys():
        return original(op, *args, **kwargs)


@patch("torch._higher_order_ops.utils", "_hop_compile_and_call", why="Dynamo would make fakes of its own")
def _call_uncompiled(original: Function, function: Function, args: Any, kwargs: Any = None) -> Any:
    return function(*args, **(kwargs or {}))
