"""Higher-order operators, run as the plain operators inside them, so that autograd and the observers see those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_fake._torch.higher_order import eager_kernel, only_calls_its_subgraph
from torch_fake._torch.pytree import tree_flatten, tree_unflatten
from torch_fake.engine.arguments import Args, Kwargs, tensors_in
from torch_fake.engine.diagnostics.errors import (
    DynamicOutputShapeException,
    UnsupportedOperatorException,
    describe,
    explain,
)
from torch_fake.engine.tensors.tensor import FakeTensor

Function = Callable[..., Any]


def run_directly(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """By a rule of ours where eager's kernel reads data or refuses any mode, and otherwise by that kernel."""
    if (rule := _RULES.get(op.name())) is not None:
        return rule(*args, **kwargs)
    if only_calls_its_subgraph(op):
        return args[0](*args[1:])
    if (kernel := eager_kernel(op)) is None:
        problem = f"the higher-order operator {op.name()} has no eager kernel that fakes could follow."
        raise UnsupportedOperatorException(explain(problem, describe(tensors_in(args)), "Write it with plain ops."))
    return kernel(*args, **kwargs)


def truth_of(predicate: Any) -> bool | None:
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


class _Flat:
    """A subgraph that gives the leaves of its result, whose structure it remembers."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.structure: Any = None

    def __call__(self, *args: Any) -> list[Any]:
        leaves, self.structure = tree_flatten(self.function(*args))
        return leaves

    def rebuild(self, leaves: Sequence[Any]) -> Any:
        return tuple(leaves) if self.structure is None else tree_unflatten(leaves, self.structure)


def _cond(predicate: Any, if_true: Function, if_false: Function, operands: Sequence[Any], **_: Any) -> Any:
    truth = truth_of(predicate)
    if truth is None:
        return _either("torch.cond", predicate, if_true(*operands), if_false(*operands))
    return (if_true if truth else if_false)(*operands)


def _switch(index: Any, branches: Sequence[Function], operands: Sequence[Any], **_: Any) -> Any:
    """An index outside the branches is clamped."""
    if len(branches) == 1:
        return branches[0](*operands)
    return _cond(index <= 0, branches[0], lambda *given: _switch(index - 1, branches[1:], given), operands)


def _while_loop(test: Function, body: Function, carried: Sequence[Any], extra: Sequence[Any], **_: Any) -> Any:
    """Runs for as long as the test is known. Then one more round shows that the shapes do not change."""
    step, values = _Flat(body), [value.clone() if isinstance(value, Tensor) else value for value in carried]
    while truth := truth_of(predicate := test(*values, *extra)):
        values = step(*values, *extra)
    if truth is None:
        values = _either("while_loop", predicate, step(*values, *extra), values)
    return step.rebuild(values)


def _scan(combine: Function, init: Sequence[Any], xs: Sequence[Tensor], extra: Sequence[Any], **_: Any) -> Any:
    step, carried, rows = _Flat(combine), list(init), []
    for slices in zip(*(x.unbind() for x in xs), strict=True):
        leaves = step(*carried, *slices, *extra)
        require_same_carry("scan", carried, leaves[: len(init)])
        carried = leaves[: len(init)]
        rows.append(leaves[len(init) :])
    if rows:
        return step.rebuild(
            [*carried, *(None if each[0] is None else torch.stack(each) for each in zip(*rows, strict=True))]
        )
    row = step(*carried, *(x.new_empty(x.shape[1:]) for x in xs), *extra)[len(init) :]
    return step.rebuild([*carried, *(None if each is None else each.new_empty((0, *each.shape)) for each in row)])


def require_same_carry(name: str, before: Sequence[Any], after: Sequence[Any]) -> None:
    if len(before) != len(after) or any(
        _kind(a) != _kind(b) or a.shape != b.shape for a, b in zip(before, after, strict=True)
    ):
        problem = f"what {name} carries must keep its shapes, dtypes and devices."
        raise RuntimeError(explain(problem, f"{describe(list(before))} against {describe(list(after))}"))


def _associative_scan(combine: Function, xs: Sequence[Tensor], additional_inputs: Sequence[Any] = ()) -> Any:
    step = _Flat(combine)
    kernel: Any = eager_kernel(torch.ops.higher_order.associative_scan)
    return step.rebuild(kernel(step, xs, additional_inputs))


_RULES: dict[str, Function] = {
    "cond": _cond,
    "switch": _switch,
    "while_loop": _while_loop,
    "scan": _scan,
    "associative_scan": _associative_scan,
    "invoke_subgraph": lambda subgraph, identifier, *operands: subgraph(*operands),
    "strict_mode": lambda subgraph, operands: subgraph(*operands),
}
