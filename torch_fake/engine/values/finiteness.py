"""The assumption that training is healthy: unknown numbers are finite, unless the program has made them otherwise."""

from __future__ import annotations

import math
import operator
from math import isfinite
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_fake._torch.dispatcher import DisableTorchFunction, real_kernels
from torch_fake.engine.arguments import Args, Kwargs
from torch_fake.engine.diagnostics.assumptions import FINITE, Assumptions
from torch_fake.engine.observers import Hook, Observer
from torch_fake.engine.operators import Operator
from torch_fake.engine.parts.values import Value, known_value
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.engine.unknown_numbers import is_marked, is_unknown_array, make_unknown
from torch_fake.engine.unknowns.exits import Exits
from torch_fake.engine.unknowns.non_finite import NonFiniteTracker, examples, flags_of
from torch_fake.patching import patch

if TYPE_CHECKING:
    from torch_fake.engine.dispatch import Engine

_CHECKS = {
    "isnan": math.isnan,
    "isinf": math.isinf,
    "isposinf": lambda number: number == math.inf,
    "isneginf": lambda number: number == -math.inf,
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_VALID = "the arguments of a distribution are valid"
_SEARCHED_ELEMENTS = 1 << 20  # of a larger literal, only the first element is checked for the NaN payload


def assume_healthy(engine: Engine) -> None:
    """From now on, reading unknown data gives unknown numbers, and all unknown data are finite."""
    engine.assumptions.healthy = True
    engine.add_observer(NonFiniteTracker())
    engine.add_observer(_Finiteness(engine.assumptions))
    engine.add_observer(_MarkedInputs())


@patch(Tensor, "__array__", why="numpy takes only a true ndarray from it, and not an unknown array")
def _as_array(original: Any, tensor: Tensor, dtype: Any = None, **options: Any) -> Any:
    array = original(tensor, dtype, **options)
    return array.__array__(dtype) if is_unknown_array(array) else array


class _MarkedInputs(Observer):
    """Makes an op's result unknown if a scalar argument or a literal holds a NaN with our payload."""

    def watch(self, op: Operator, args: Args, kwargs: Kwargs, result: Any) -> Hook | None:
        if op.name.startswith("lift_fresh") and not isinstance(args[0], FakeTensor):
            return _forget_results if _holds_mark(args[0]) else None
        if any(isinstance(each, float) and each != each for each in (*args, *kwargs.values())):
            return _forget_results_of_mark
        return None


def _holds_mark(real: Tensor) -> bool:
    if not real.is_floating_point() or not real.is_cpu or not real.numel():
        return False
    with real_kernels(), DisableTorchFunction():
        looked_at = real if real.numel() <= _SEARCHED_ELEMENTS else real[(0,) * real.dim()]
        if looked_at.itemsize < 2 or looked_at.layout is not torch.strided:  # too narrow for the payload, or not plain
            return False
        return any(map(is_marked, looked_at[looked_at.isnan()].tolist()))


def _forget_results_of_mark(args: Args, kwargs: Kwargs, result: Any) -> None:
    if any(map(is_marked, (*args, *kwargs.values()))):
        make_unknown(result, Exits.unfollowed_special)


def _forget_results(args: Args, kwargs: Kwargs, result: Any) -> None:
    make_unknown(result, Exits.unfollowed_special)


class _Finiteness(Observer):
    """Gives values to the results of checks. `isfinite` arrives as `x == x` and `abs(x) != inf`."""

    def __init__(self, assumptions: Assumptions) -> None:
        self.assumptions = assumptions

    def watch(self, op: Operator, args: Args, kwargs: Kwargs, result: Any) -> Hook | None:
        if not op.is_aten or op.written_names or not isinstance(result, FakeTensor) or result.is_meta:
            return None
        if op.name == "_is_all_true":  # torch calls it only to validate arguments, such as a distribution's
            return lambda args, kwargs, result: self._settle(result, True, _VALID)
        if (check := _CHECKS.get(op.name)) is not None:
            return lambda args, kwargs, result: self._settle(result, _for_all(check, args[0]))
        compare = _COMPARISONS.get(op.name)
        if compare is None or not args[0].is_floating_point():
            return None
        if not isinstance(args[1], FakeTensor) and _infinity(args[1]) is None:
            return None
        return lambda args, kwargs, result: self._settle(result, _compare_finite(compare, *args))

    def _settle(self, result: FakeTensor, answer: bool | None, assumed: str = FINITE) -> None:
        contents = result._contents
        if answer is not None and contents.value is None:
            contents.value = Value(contents.nbytes, torch.bool)
            with real_kernels(), DisableTorchFunction():
                contents.value.data = torch.full((), answer, dtype=torch.bool, device="cpu")
            self.assumptions.note(assumed)


def _for_all(check: Any, unknown: FakeTensor) -> bool | None:
    """The answer, if it is the same for all finite numbers and for whatever else the program has put there."""
    if unknown._contents.value is not None:
        return None
    answers = set(map(check, examples(flags_of(unknown))))
    return answers.pop() if len(answers) == 1 else None


def _compare_finite(compare: Any, first: FakeTensor, second: Any) -> bool | None:
    if first is second:
        return _for_all(lambda number: compare(number, number), first)
    if first._contents.value is None and (bound := _infinity(second)) is not None:
        return _for_all(lambda number: compare(number, bound), first)
    if isinstance(second, FakeTensor) and second._contents.value is None and (bound := _infinity(first)) is not None:
        return _for_all(lambda number: compare(bound, number), second)
    return None


def _infinity(operand: Any) -> float | None:
    if isinstance(operand, FakeTensor) and operand.dim() == 0 and (real := known_value(operand)) is not None:
        with real_kernels(), DisableTorchFunction():
            operand = real.item()
    return operand if isinstance(operand, float) and not isfinite(operand) and not is_marked(operand) else None
