"""What rewritten code calls, to put the marker back on the NaN that Python or numpy has left of an unknown number."""

from __future__ import annotations

import math
import re
import statistics
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from torch_fake.engine.arguments import map_instances
from torch_fake.engine.tensor import FakeTensor
from torch_fake.engine.unknown_numbers import UnknownNumber, current_assumptions, holds_unknown, is_marked
from torch_fake.integrations.extremes import unless_unknown

_CONVERSION = re.compile(r"%(\([^)]*\))?([-#0 +]*)(\d*)(?:\.\d*)?[hlL]?([a-zA-Z%])")


def restore(value: Any) -> Any:
    kind = type(value)
    if kind is float:
        return UnknownNumber() if value != value and is_marked(value) else value
    if kind.__module__ == "numpy":
        from torch_fake.engine.unknown_arrays import restore_mark

        return restore_mark(value)
    return value


def operand(value: Any) -> Any:
    """For what is about to be compared or ranked. After `losses[epoch] = loss`, an array is unknown in part."""
    if type(value).__module__ != "numpy":
        return restore(value)
    from torch_fake.engine.unknown_arrays import restore_mark

    return restore_mark(value, in_part=True)


def for_numpy(value: Any) -> Any:
    """numpy would strip a list of unknown numbers before anything of ours is called: its `argmin` would be 0."""
    numbers = list(value) if isinstance(value, deque) else value
    if not isinstance(numbers, (list, tuple)) or not holds_unknown(numbers):
        return operand(value)
    from torch_fake.engine.unknown_arrays import array_of_list

    return array_of_list(numbers)


def _read(value: Any) -> Any:
    is_unknown_array = type(value).__name__ == "UnknownArray"  # by name, since numpy is optional
    return restore(value.item() if (is_unknown_array or isinstance(value, FakeTensor)) and value.ndim == 0 else value)


def percent(template: str, values: Any) -> str:
    template, values = with_question_marks(template, values)
    return template % values


def with_question_marks(template: str, values: Any) -> tuple[str, Any]:
    """A `%` template and its values, with each unknown number formatted as the text `?`."""
    if "*" in template and re.search(r"%[-#0 +.\d]*\*", template):
        return template, values
    by_name = isinstance(values, Mapping)
    items = dict(values) if by_name and "%(" in template else list(values) if isinstance(values, tuple) else [values]
    positions = iter(range(len(items)))
    marked: list[Any] = []

    def convert(match: re.Match[str]) -> str:
        name, flags, width, kind = match.groups()
        key: Any = None if kind == "%" else name[1:-1] if name else next(positions, None)
        is_given = key in items if isinstance(items, dict) else isinstance(key, int)
        if not is_given or kind in "sra" or not is_marked(_read(items[key])):
            return match[0]
        marked.append(key)
        return f"%{name or ''}{'-' * ('-' in flags)}{width}s"

    changed = _CONVERSION.sub(convert, template)
    for key in marked:
        items[key] = "?"
    return (changed, items if isinstance(items, dict) else tuple(items)) if marked else (template, values)


def _to_int(*args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs:
        return int(*args, **kwargs)
    value = _read(args[0])
    is_open = isinstance(value, UnknownNumber) and not current_assumptions().covers_line()
    return math.trunc(value) if is_open else int(value)


def _map(function: Any, *iterables: Any, **options: Any) -> Any:
    is_stripping = function is float or getattr(function, "__module__", None) in ("math", "numpy")
    results = map(tolerant(function), *iterables, **options)
    return map(restore, results) if is_stripping else results


def _keeping_the_mark(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        args = map_instances((float, FakeTensor), _read, args)
        result = function(*args, **kwargs)
        return (
            map_instances((int, float), lambda each: UnknownNumber(type(each)), result)
            if holds_unknown(args)
            else result
        )

    return call


_STATISTICS = ("mean", "median", "stdev", "pstdev", "variance", "pvariance")
_COMPARING = (min, max, sorted, *(getattr(statistics, name) for name in _STATISTICS))
_LOSING_THE_MARK = (math.atan2, math.copysign, math.dist, math.frexp, math.hypot, math.isclose)
_TOLERANT: dict[Any, Callable[..., Any]] = {
    int: _to_int,
    map: _map,
    **{each: unless_unknown(each) for each in _COMPARING},
    **{each: _keeping_the_mark(each) for each in _LOSING_THE_MARK},
}
_TOLERANT_BY_ID = {id(function): stand_in for function, stand_in in _TOLERANT.items()}  # a callee may be unhashable
TOLERANT_NAMES = {function.__name__ for function in _TOLERANT}


def tolerant(function: Any) -> Any:
    """In place of a function that would refuse an unknown number, or answer as for NaN, one that gives another."""
    return _TOLERANT_BY_ID.get(id(function), function)
