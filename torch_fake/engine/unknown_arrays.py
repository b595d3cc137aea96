"""numpy arrays of unknown numbers. Import this only once the program uses numpy.

A function of one runs on arrays of ones, which gives its result's shape and type, and the result is unknown in turn.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from torch_fake.engine.arguments import map_instances
from torch_fake.engine.array_shapes import require_computable, result_like
from torch_fake.engine.assumptions import FINITE
from torch_fake.engine.errors import DynamicOutputShapeException, explain
from torch_fake.engine.unknown_numbers import (
    COMPUTED,
    MARK,
    MARK_BITS,
    MARK_MASK,
    UnknownNumber,
    current_assumptions,
    is_marked,
    needs_value,
)

_MOST_HELD = 1 << 16
_MOST_SEARCHED = 1 << 20
_KINDS = {"b": bool, "i": int, "u": int}
_FINITENESS = {"isnan", "isinf", "isfinite", "isposinf", "isneginf"}
_READS_NO_VALUES = {
    "shape", "ndim", "size", "result_type", "can_cast", "iscomplexobj", "isrealobj", "zeros_like", "ones_like",
    *_FINITENESS,
}  # fmt: skip
# These see the NaNs themselves.
_STORES_VALUES = {"save", "savez", "savez_compressed", "savetxt", "array2string", "array_repr", "array_str", "copyto"}
_SIZE_DEPENDS_ON_VALUES = {
    "nonzero", "flatnonzero", "argwhere", "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values",
    "bincount", "extract", "compress",
}  # fmt: skip
_NEEDS_ALL_VALUES = {"trim_zeros", "union1d", "intersect1d", "setdiff1d", "setxor1d"}
_WRITES_IN_PLACE = {"put", "place", "putmask", "put_along_axis", "fill_diagonal"}
_NEED_VARIETY = ("numpy.linalg", "scipy")  # to these, a matrix of ones is singular and a sample of ones is constant
_TAKES_SIZES_SECOND = {"repeat", "delete", "split", "array_split", "tile"}


def unknown_array(shape: tuple[int, ...], dtype: Any, origin: str = COMPUTED) -> UnknownArray:
    """A large one takes no memory, and cannot be written to."""
    dtype = np.dtype(dtype)
    memory = np.broadcast_to(np.array(MARK, dtype if dtype.kind in "fc" else np.float64), shape)
    array = (memory.copy() if memory.size <= _MOST_HELD else memory).view(UnknownArray)
    array._dtype, array.origin = dtype, origin
    return array


def array_of_list(numbers: Any) -> Any:
    """The unknown array for nested lists of numbers, or the list itself if it holds other things."""
    try:
        ones = np.array(map_instances(UnknownNumber, _ones, numbers))
    except ValueError:
        return numbers
    return unknown_array(ones.shape, ones.dtype) if ones.dtype.kind in "biuf" else numbers


def restore_mark(value: Any, *, in_part: bool = False) -> Any:
    """The unknown array or number that numpy has reduced to NaNs, or else the value itself."""
    if not isinstance(value, (np.ndarray, np.floating)) or value.dtype.kind != "f" or not value.size:
        return value
    if not isinstance(value, np.ndarray):
        return UnknownNumber() if is_marked(float(value)) else value
    if type(value) is not np.ndarray:
        return value
    is_unknown = is_marked_in_part(value) if in_part else is_marked(float(value.flat[0])) and _marks(value).all()
    return value.view(UnknownArray) if is_unknown else value


def is_marked_in_part(array: Any) -> bool:
    """A very large array is data, or else unknown from its first element on."""
    if not isinstance(array, np.ndarray) or np.asarray(array).dtype.kind != "f" or not array.size:
        return False
    if array.size > _MOST_SEARCHED:
        return is_marked(float(array.flat[0]))
    return bool(np.isnan(np.asarray(array)).any() and _marks(array).any())


def _marks(array: Any) -> Any:
    distinct = np.asarray(array)[(*(slice(None) if step else slice(1) for step in array.strides), ...)]
    return np.asarray(distinct, np.float64).view(np.uint64) & np.uint64(MARK_MASK) == MARK_BITS


def marks_in(array: Any) -> Any:
    """Which elements of an array of floats are unknown."""
    return np.broadcast_to(_marks(array), array.shape)


def _ones(unknown: Any) -> Any:
    if isinstance(unknown, UnknownNumber):
        return unknown.kind(1)
    return np.broadcast_to(np.ones((), unknown.dtype), unknown.shape)


def _varied(unknown: Any) -> Any:
    """Distinct positive numbers. A square matrix of them is symmetric and positive definite."""
    ones = _ones(unknown)
    if not np.ndim(ones) or ones.dtype.kind == "b":
        return ones
    require_computable("linear algebra and statistics", ones)
    numbers = np.random.default_rng(0).uniform(1, 3, ones.shape)
    if ones.ndim > 1 and ones.shape[-1] == ones.shape[-2]:
        numbers = numbers + numbers.swapaxes(-1, -2) + 6 * ones.shape[-1] * np.eye(ones.shape[-1])
    return numbers.astype(ones.dtype)


def as_unknown(result: Any, origin: str = COMPUTED) -> Any:
    """The same structure, with each number and array unknown."""
    if isinstance(result, dict):
        return {name: as_unknown(item, origin) for name, item in result.items()}
    if isinstance(result, list):
        return [as_unknown(item, origin) for item in result]
    if isinstance(result, tuple):  # SciPy's results are named tuples with more attributes
        twin = tuple.__new__(type(result), as_unknown(list(result), origin))
        getattr(twin, "__dict__", {}).update(as_unknown(getattr(result, "__dict__", {}), origin))
        return twin
    if isinstance(result, np.ndarray):
        return unknown_array(result.shape, result.dtype, origin)
    if isinstance(result, (np.number, np.bool_, int, float)):
        return UnknownNumber(_KINDS.get(np.result_type(result).kind, float), origin)
    return result


def _apply(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    unknowns: list[Any] = []
    map_instances((UnknownArray, UnknownNumber), unknowns.append, (args, kwargs))
    origin = unknowns[0].origin if unknowns else COMPUTED
    if name in _NEEDS_ALL_VALUES:
        args = map_instances(UnknownArray, _assumed_values, args)
    elif name in _SIZE_DEPENDS_ON_VALUES or (name == "where" and len(args) == 1):
        args = (_with_assumed_count(name, args[0], origin), *args[1:])
    elif name in _TAKES_SIZES_SECOND and len(args) > 1 and isinstance(args[1], (UnknownArray, UnknownNumber)):
        args = (args[0], _assumed_values(args[1]), *args[2:])
    targets = kwargs.pop("out", None)
    if name in _FINITENESS:
        current_assumptions().note(FINITE)
        if isinstance(args[0], UnknownArray) and args[0].size <= _MOST_SEARCHED:  # it may be unknown only in part
            return function(np.where(marks_in(args[0]), 1, np.asarray(args[0])))
    stand_in = _varied if str(getattr(function, "__module__", "")).startswith(_NEED_VARIETY) else _ones
    args, kwargs = map_instances((UnknownArray, UnknownNumber), stand_in, (args, kwargs))
    with np.errstate(all="ignore"):
        result = result_like(name, function, args, kwargs)
    result = result if name in _READS_NO_VALUES else as_unknown(result, origin)
    return result if targets is None else _write(result, targets[0] if isinstance(targets, tuple) else targets)


def _write(result: Any, target: Any) -> Any:
    """`total += unknown` rebinds `total` to what this returns, and marks the old array where it can."""
    if target.dtype.kind in "fc" and target.flags.writeable:
        np.asarray(target)[...] = result
    return unknown_array(target.shape, target.dtype, result.origin) if hasattr(result, "origin") else target


def _assumed_values(unknown: Any) -> Any:
    assumptions, ones = current_assumptions(), np.asarray(_ones(unknown))
    require_computable("reading", ones)
    values = assumptions.numbers(ones.size)
    if values is None:
        raise needs_value(unknown.origin, branch=False, assumptions=assumptions)
    return np.array(values, ones.dtype).reshape(ones.shape)


def _with_assumed_count(name: str, data: Any, origin: str) -> Any:
    """Data of the same shape, with as many distinct or nonzero elements as the user says that it has."""
    require_computable(name, np.asarray(data))
    assumptions, size = current_assumptions(), np.size(data)
    count = assumptions.size(at_most := None if name == "bincount" else size)
    if count is None:
        problem = f"the size that numpy's {name} gives depends on values that fake tensors do not have."
        raise DynamicOutputShapeException(explain(problem, origin, assumptions.size_remedy(at_most)))
    if name == "bincount":
        require_computable(name, np.broadcast_to(0, count))
        return np.full(size, count - 1)
    positions = np.arange(size).reshape(np.shape(data))
    return np.minimum(positions, count - 1) if name.startswith("unique") else positions < count


def apply_ufunc(ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if method == "at":
        return _write_somewhere(ufunc.at, *inputs)
    return _apply(ufunc.__name__, getattr(ufunc, method), inputs, kwargs)


def _write_somewhere(function: Any, target: Any, *args: Any, **kwargs: Any) -> None:
    """An array of floats becomes unknown. One of integers cannot, so it needs the values."""
    if target.dtype.kind in "fc" and not isinstance(target, UnknownArray):
        target[...] = MARK
    elif not isinstance(target, UnknownArray):
        function(target, *map_instances((UnknownArray, UnknownNumber), _assumed_values, args), **kwargs)


def apply_function(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function.__name__ in _WRITES_IN_PLACE:
        return _write_somewhere(function, *args, **kwargs)
    if function.__name__ not in _STORES_VALUES:
        return _apply(function.__name__, function, args, dict(kwargs))
    args, kwargs = map_instances((UnknownArray, UnknownNumber), np.asarray, (args, kwargs))
    return function(*args, **kwargs)


def _on_ones(name: str) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return _apply(name, getattr(np.ndarray, name), args, kwargs)

    return method


class UnknownArray(np.ndarray):
    """Its memory holds NaNs, so an array of integers or booleans is float64 to C, and once stripped of its class."""

    _dtype: Any
    origin: str

    def __array_finalize__(self, parent: Any) -> None:
        self._dtype, self.origin = getattr(parent, "_dtype", super().dtype), getattr(parent, "origin", COMPUTED)

    @property
    def dtype(self) -> Any:
        return self._dtype

    def __array_ufunc__(self, *args: Any, **kwargs: Any) -> Any:
        return apply_ufunc(*args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return apply_function(function, args, kwargs)

    def __getitem__(self, index: Any) -> Any:
        index = map_instances((UnknownArray, UnknownNumber), _any_index, index)
        if self.size > _MOST_HELD and not any(self.strides):  # elements of no bytes, since a list of rows copies them
            return self._shaped_like(np.empty(self.shape, [])[index])
        part = super().__getitem__(index)
        return part if isinstance(part, np.ndarray) else self._number()

    def _shaped_like(self, part: Any) -> Any:
        return unknown_array(part.shape, self.dtype, self.origin) if isinstance(part, np.ndarray) else self._number()

    def __setitem__(self, index: Any, value: Any) -> None:
        """What is written joins the unknown."""

    def _number(self) -> UnknownNumber:
        return UnknownNumber(_KINDS.get(self.dtype.kind, float), self.origin)

    def __iter__(self) -> Any:
        return (self[position] for position in range(len(self)))

    def item(self, *index: Any) -> Any:
        super().item(*index)
        return self._number()

    def copy(self, order: Any = "C") -> Any:
        return unknown_array(self.shape, self.dtype, self.origin)

    def flatten(self, order: Any = "C") -> Any:
        return unknown_array((self.size,), self.dtype, self.origin)

    ravel = flatten

    def tolist(self) -> Any:
        require_computable("tolist", self)
        return [part.tolist() for part in self] if self.ndim else self._number()

    def __contains__(self, value: object) -> bool:
        return bool(UnknownNumber(bool, self.origin))

    def __bool__(self) -> bool:
        return bool(self.item()) if self.size == 1 else super().__bool__()

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return super().__index__() if self.ndim else self.item().__index__()

    def __str__(self) -> str:
        return np.array2string(np.asarray(self), formatter={"all": lambda _: "?"})

    def __repr__(self) -> str:
        return f"array({self}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) if self.ndim else format(self.item(), spec)

    # The methods that go through neither protocol.
    argmax, argmin, argsort, argpartition = map(_on_ones, ("argmax", "argmin", "argsort", "argpartition"))
    astype, nonzero, searchsorted, dot, round = map(_on_ones, ("astype", "nonzero", "searchsorted", "dot", "round"))
    mean, std, var = map(_on_ones, ("mean", "std", "var"))


def _any_index(index: Any) -> Any:
    """Which elements it picks does not matter, but how many does."""
    if isinstance(index, UnknownArray) and index.dtype.kind == "b":
        return _with_assumed_count("indexing with a mask", index, index.origin)
    return _ones(index) * 0
