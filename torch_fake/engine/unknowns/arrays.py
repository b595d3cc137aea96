"""numpy arrays of unknown numbers. Import this only once the program uses numpy.

A function of one runs on arrays of ones, which gives its result's shape and type, and the result is unknown in turn.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin

from torch_fake.engine.arguments import map_instances
from torch_fake.engine.diagnostics.assumptions import FINITE
from torch_fake.engine.diagnostics.errors import DynamicOutputShapeException, explain
from torch_fake.engine.parts.contents import Contents, Origin
from torch_fake.engine.unknown_numbers import (
    COMPUTED,
    MARK,
    MARK_BITS,
    MARK_MASK,
    Unknown,
    UnknownNumber,
    current_assumptions,
    flags_among,
    flags_in,
    holds_unknown,
    is_marked,
    needs_value,
)
from torch_fake.engine.unknowns.array_shapes import MOST_COMPUTED, require_computable, result_like
from torch_fake.engine.unknowns.exits import Exits, leave
from torch_fake.engine.unknowns.non_finite import NAN, NEGATIVE, NON_FINITE, POSITIVE, ZERO, add_flags, examples, spread
from torch_fake.engine.unknowns.sizes import NEEDS_ALL_VALUES, SIZE_DEPENDS_ON_VALUES

_MOST_SEARCHED = 1 << 20
_KINDS = {"b": bool, "i": int, "u": int}
_FINITENESS = {"isnan", "isinf", "isfinite", "isposinf", "isneginf"}
_READS_NO_VALUES = {
    "shape", "ndim", "size", "result_type", "can_cast", "iscomplexobj", "isrealobj", "zeros_like", "ones_like",
    *_FINITENESS,
}  # fmt: skip
_STORES_VALUES = {"save", "savez", "savez_compressed", "savetxt"}
_PRINTS_VALUES = {"array2string", "array_repr", "array_str"}
_WRITES_IN_PLACE = {"put", "place", "putmask", "put_along_axis", "fill_diagonal", "copyto"}
_AT_POLE = {"log", "log2", "log10", "reciprocal", "divide", "floor_divide", "remainder"}
_NEED_VARIETY = ("numpy.linalg", "scipy")  # to these, a matrix of ones is singular and a sample of ones is constant
_ADDS_COUNTS = {"sum", "cumsum", "add", "subtract", "multiply", "max", "astype", "concatenate"}
_TAKES_SIZES_SECOND = {"repeat", "delete", "split", "array_split", "tile"}
# Attributes of an array, by what they do.
_METADATA = {"shape", "dtype", "ndim", "size", "itemsize", "nbytes", "device"}
_VIEWS = {"T", "mT", "real", "imag", "reshape", "ravel", "squeeze", "transpose", "swapaxes", "diagonal"}
_WRITES = {"fill", "put", "sort", "partition", "setflags"}
_GIVES_MEMORY = {"data", "ctypes", "tobytes", "tofile", "byteswap", "getfield", "__dlpack__", "__dlpack_device__"}
_FROM_AN_ARRAY = Origin("an unknown numpy array")


def array_of_list(numbers: Any) -> Any:
    """The unknown array for nested lists of numbers, or the list itself if it holds other things."""
    try:
        ones = np.array(map_instances(Unknown, _one_number, numbers))
    except ValueError:
        return numbers
    return UnknownArray(ones.shape, ones.dtype, special=flags_among(numbers)) if ones.dtype.kind in "biuf" else numbers


def _one_number(unknown: Any) -> Any:
    if isinstance(unknown, UnknownArray) and unknown.ndim:
        raise ValueError("a list of arrays is not one array to every function")
    return _ones(unknown)


def restore_mark(value: Any, *, in_part: bool = False) -> Any:
    """Turn NaNs with our payload back into an unknown array or number. Any other value comes back as it is."""
    if isinstance(value, np.floating):
        return UnknownNumber(special=Exits.unfollowed_special) if is_marked(float(value)) else value
    if type(value) is not np.ndarray or value.dtype.kind != "f" or not value.size:
        return value
    if not (is_marked_in_part(value) if in_part else is_marked(float(value.flat[0])) and _marks(value).all()):
        return value
    array = UnknownArray(value.shape, value.dtype, special=Exits.unfollowed_special | _flags_of_known(value))
    array.marked = value
    return array


def is_marked_in_part(array: Any) -> bool:
    """Of a very large array, only the first element is checked for the NaN payload."""
    if not issubclass(type(array), np.ndarray) or np.asarray(array).dtype.kind != "f" or not array.size:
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
    return unknown.ones


def _flags_of_known(array: Any) -> int:
    if array.dtype.kind not in "biuf" or array.size > MOST_COMPUTED:
        return 0
    flags = 0 if array.all() else ZERO
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return flags
    flags |= NEGATIVE * bool(np.isneginf(array).any()) | POSITIVE * bool(np.isposinf(array).any())
    return flags | NAN * bool((np.isnan(array) & ~marks_in(array)).any())


def _flags(data: Any) -> int:
    if isinstance(data, (list, tuple, dict)):
        return functools.reduce(int.__or__, map(_flags, data.values() if isinstance(data, dict) else data), 0)
    if isinstance(data, Unknown) or not isinstance(data, (np.ndarray, np.number, int, float)):
        return flags_in(data)
    return _flags_of_known(np.asarray(data))


def _result_flags(name: str, args: Any, kwargs: dict[str, Any]) -> int:
    if name == "nan_to_num":
        return spread(_flags(kwargs))
    if name in _AT_POLE and _flags(args[-1]) & ZERO:
        return NON_FINITE
    flags = _flags(args[:1] if name == "norm" else (args, kwargs))
    return spread(flags) | (flags & ZERO if name in ("multiply", "where", "astype") else 0)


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


def as_unknown(result: Any, origin: str = COMPUTED, special: int = 0) -> Any:
    """The same structure, with each number and array unknown."""
    if isinstance(result, dict):
        return {name: as_unknown(item, origin, special) for name, item in result.items()}
    if isinstance(result, list):
        return [as_unknown(item, origin, special) for item in result]
    if isinstance(result, tuple):  # SciPy's results are named tuples with more attributes
        twin = tuple.__new__(type(result), as_unknown(list(result), origin, special))
        getattr(twin, "__dict__", {}).update(as_unknown(getattr(result, "__dict__", {}), origin, special))
        return twin
    if isinstance(result, Unknown):
        return result
    if isinstance(result, np.ndarray):
        return UnknownArray(result.shape, result.dtype, origin, special)
    if isinstance(result, (np.number, np.bool_, int, float)):
        return UnknownNumber(_KINDS.get(np.result_type(result).kind, float), origin, special)
    return result


def _apply(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    unknowns: list[Any] = []
    map_instances(Unknown, unknowns.append, (args, kwargs))
    origin, targets = unknowns[0].origin if unknowns else COMPUTED, kwargs.pop("out", None)
    special = _result_flags(name, args, kwargs)
    if name in NEEDS_ALL_VALUES:
        args = map_instances(UnknownArray, _assumed_values, args)
    elif name in SIZE_DEPENDS_ON_VALUES and (name != "where" or len(args) == 1):
        args = (_with_assumed_count(name, args[0], origin), *args[1:])
    elif name in _TAKES_SIZES_SECOND and len(args) > 1 and isinstance(args[1], Unknown):
        args = (args[0], _assumed_values(args[1]), *args[2:])
    is_settled = name in _READS_NO_VALUES
    if name in _FINITENESS and getattr(args[0], "marked", None) is not None and not Exits.unfollowed_special:
        current_assumptions().note(FINITE)
        return function(np.where(marks_in(args[0].marked), 1, args[0].marked))
    if name in _FINITENESS:
        is_settled = len(set(function(np.array(examples(flags_in(args[0])))).tolist())) == 1
        if is_settled:
            current_assumptions().note(FINITE)
    placeholder = _varied if str(getattr(function, "__module__", "")).startswith(_NEED_VARIETY) else _ones
    if name in _ADDS_COUNTS and targets is None and unknowns and all(each.stand_in is not None for each in unknowns):
        args, kwargs = map_instances(Unknown, lambda each: each.stand_in, (args, kwargs))
        counts = function(*args, **kwargs)
        return _with_stand_in(as_unknown(counts, origin, special), counts)
    args, kwargs = map_instances(Unknown, placeholder, (args, kwargs))
    with np.errstate(all="ignore"):
        result = result_like(name, function, args, kwargs)
    result = result if is_settled else as_unknown(result, origin, special)
    return result if targets is None else _write(result, targets[0] if isinstance(targets, tuple) else targets)


def _write(result: Any, target: Any) -> Any:
    """`total += unknown` rebinds `total` to what this returns, but the old array may have other names."""
    if isinstance(target, UnknownArray) or not isinstance(result, Unknown):
        target[...] = result
        return target
    twin = UnknownArray(target.shape, target.dtype, result.origin, result.special)
    target[...] = twin.bare(target.dtype, may_follow=False)
    return twin


def _assumed_values(unknown: Any) -> Any:
    assumptions, ones = current_assumptions(), np.asarray(_ones(unknown))
    require_computable("reading", ones)
    values = assumptions.numbers(ones.size)
    if values is None:
        raise needs_value(unknown.origin, branch=False, assumptions=assumptions)
    return np.array(values, ones.dtype).reshape(ones.shape)


def _with_assumed_count(name: str, data: Any, origin: str) -> Any:
    """Data of the same shape, with as many distinct or nonzero elements as the user says that it has."""
    data = np.asarray(map_instances(Unknown, _ones, data))
    require_computable(name, data)
    assumptions, size = current_assumptions(), data.size
    count = assumptions.size(at_most := None if name == "bincount" else size)
    if count is None:
        count = assumptions.chosen_size(0, at_most)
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
    """An array of floats is filled with the NaN payload. One of integers cannot be, so it needs the values."""
    if isinstance(target, UnknownArray) and target.marked is not None:
        _write_somewhere(function, target.marked, *args, **kwargs)
    elif isinstance(target, UnknownArray):
        target[...] = args[-1]
    elif function is np.copyto:
        function(target, *map_instances(Unknown, lambda each: np.asarray(each, target.dtype), args), **kwargs)
    elif target.dtype.kind in "fc" and holds_unknown(args) and not current_assumptions().covers_line():
        leave(COMPUTED, spread(_flags(args)), may_follow=False)
        target[...] = MARK
    else:
        function(target, *map_instances(Unknown, _assumed_values, args), **kwargs)


def apply_function(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = function.__name__
    if name in _WRITES_IN_PLACE:
        return _write_somewhere(function, *args, **kwargs)
    if name in _PRINTS_VALUES:
        return repr(args[0]) if name == "array_repr" else str(args[0])
    if name not in _STORES_VALUES:
        return _apply(name, function, args, dict(kwargs))
    args, kwargs = map_instances(Unknown, lambda each: _as_array(each).bare(may_follow=False), (args, kwargs))
    return function(*args, **kwargs)


def _as_array(unknown: Any) -> UnknownArray:
    return unknown if isinstance(unknown, UnknownArray) else UnknownArray((), unknown.kind, special=unknown.special)


@functools.lru_cache(maxsize=256)
def _filled(value: float, dtype: Any, shape: tuple[int, ...]) -> Any:
    """Read-only, so that a loop over the elements of unknown arrays can share them."""
    return np.broadcast_to(np.array(value, dtype), shape)


class _Memory:
    """What an unknown array shares with its views, and with the tensors that it came from or became."""

    def __init__(self, special: int) -> None:
        self.special = special
        self.tensors: list[Contents] = []


class UnknownArray(Unknown, NDArrayOperatorsMixin):
    """A proxy that passes `isinstance(x, ndarray)` and takes no memory. C code has to call `__array__`."""

    marked: Any = None  # the program's own array, where this stands for one that holds marked NaNs
    stand_in: Any = None  # for counts of choices, if those are spread evenly

    def __init__(self, shape: tuple[int, ...], dtype: Any, origin: str = COMPUTED, special: int = 0) -> None:
        self.ones, self.origin = _filled(1, np.dtype(dtype), tuple(shape)), origin
        self.memory = _Memory(special if self.ones.dtype.kind in "fc" else special & ZERO)
        if not Exits.any_made:
            Exits.any_made = True

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    @property
    def special(self) -> int:  # type: ignore[override]
        own = self.memory.special
        return functools.reduce(int.__or__, (each.special for each in self.memory.tensors), own)

    def bare(self, dtype: Any = None, *, may_follow: bool = True) -> Any:
        """A real array that is not to be written to, of assumed values or else of placeholders."""
        wanted = self.dtype if dtype is None else np.dtype(dtype)
        if wanted.kind == "O":
            return np.fromiter(self.flatten(), object, self.size).reshape(self.shape)
        if self.marked is not None:
            leave(self.origin, self.special, may_follow=may_follow)
            return self.marked.astype(wanted, copy=False)
        if self.size <= MOST_COMPUTED and (values := current_assumptions().numbers(self.size)) is not None:
            return np.array(values, self.dtype).astype(wanted).reshape(self.shape)
        if self.size > MOST_COMPUTED and (value := current_assumptions().number()) is not None:
            return np.broadcast_to(np.array(value).astype(self.dtype).astype(wanted), self.shape)
        is_followed = not self.size or leave(self.origin, self.special, may_follow=may_follow)
        if dtype is None and wanted.kind in "biu" and _is_index():
            is_mask = wanted.kind == "b"
            return (
                _with_assumed_count("indexing with a mask", self, self.origin) if is_mask else self.placeholders(wanted)
            )
        needs_floats = wanted.kind not in "fc" and dtype is None and not is_followed  # to carry the NaN payload
        return self.placeholders(float if needs_floats else wanted)

    def placeholders(self, dtype: Any) -> Any:
        if self.marked is not None:
            return self.marked
        return _filled(MARK if np.dtype(dtype).kind in "fc" else 0, np.dtype(dtype), self.shape).view()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        bare = self.bare(dtype)
        return bare.copy() if bare.size <= _MOST_SEARCHED and (copy or self.marked is None) else bare

    def as_tensor(self) -> Any:
        dtype = getattr(torch, self.dtype.name)
        tensor: Any = torch.empty(self.shape, dtype=dtype, device="cpu")
        tensor._contents.origin = _FROM_AN_ARRAY
        add_flags(tensor._contents, self.special)
        self.memory.tensors = [*self.memory.tensors[-7:], tensor._contents]
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_instances(cls, cls.as_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __array_ufunc__(self, *args: Any, **kwargs: Any) -> Any:
        return apply_ufunc(*args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return apply_function(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _METADATA:
            return getattr(self.ones, name)
        if name in _GIVES_MEMORY:
            return getattr(np.array(self.bare(self.dtype, may_follow=False)), name)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        if name in _WRITES:
            return lambda *args, **kwargs: self.__setitem__(..., args)
        if name not in _VIEWS:
            return lambda *args, **kwargs: _apply(name, getattr(np.ndarray, name), (self, *args), kwargs)
        if name == "ravel":  # numpy's would copy
            return lambda order="C": self.reshape(-1)
        view = getattr(self.ones, name)
        return (lambda *args, **kwargs: self._part(view(*args, **kwargs))) if callable(view) else self._part(view)

    def _part(self, part: Any, dtype: Any = None) -> Any:
        if not isinstance(part, np.ndarray):
            return self._number()
        view = UnknownArray(part.shape, dtype or part.dtype, self.origin)
        view.memory = self.memory
        return view

    def _number(self) -> UnknownNumber:
        return UnknownNumber(_KINDS.get(self.dtype.kind, float), self.origin, self.special)

    def __getitem__(self, index: Any) -> Any:
        """Index an array of zero-byte elements, since advanced indexing makes a copy."""
        part = self._part(np.empty(self.shape, [])[map_instances(Unknown, _any_index, index)], self.dtype)
        return part if self.stand_in is None or holds_unknown(index) else _with_stand_in(part, self.stand_in[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        """The array stays unknown, and gains the written value's flags for infinity and NaN."""
        self.stand_in = None
        self.memory.special |= (flags := _flags(value))
        for contents in self.memory.tensors:
            contents.forget(_FROM_AN_ARRAY)
            add_flags(contents, flags)

    def __len__(self) -> int:
        return len(self.ones)

    def __iter__(self) -> Any:
        return (self[position] for position in range(len(self)))

    def item(self, *index: Any) -> Any:
        self.ones.item(*index)
        return self._number()

    def copy(self, order: Any = "C") -> Any:
        return UnknownArray(self.shape, self.dtype, self.origin, self.special)

    def __reduce__(self) -> Any:
        return UnknownArray, (self.shape, self.dtype.str, COMPUTED, self.special)

    def flatten(self, order: Any = "C") -> Any:
        return UnknownArray((self.size,), self.dtype, self.origin, self.special)

    def view(self, dtype: Any = None, type: Any = None) -> Any:
        if dtype is None or dtype is np.ndarray:
            return self[...]
        row = np.empty(self.shape[-1:], self.dtype).view(dtype)
        return UnknownArray(self.shape[:-1] + row.shape, row.dtype, self.origin, spread(self.special))

    base = None
    flat = property(flatten)
    flags = property(lambda self: np.empty([min(size, 2) for size in self.shape], self.dtype).flags)
    strides = property(lambda self: tuple(math.prod(self.shape[at + 1 :]) * self.itemsize for at in range(self.ndim)))

    def tolist(self) -> Any:
        require_computable("tolist", self)
        if self.ndim > 1:
            return [part.tolist() for part in self]
        return list(self) if self.ndim else self._number()

    def __contains__(self, value: object) -> bool:
        return bool(UnknownNumber(bool, self.origin))

    def __bool__(self) -> bool:
        return bool(self.item()) if self.size == 1 else bool(self.ones)

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        return self.ones.__index__() if self.ndim else self.item().__index__()

    def __str__(self) -> str:
        return np.array2string(self.ones, formatter={"all": lambda _: "?"})

    def __repr__(self) -> str:
        return f"array({self}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return object.__format__(self, spec) if self.ndim else format(self.item(), spec)


def _is_index() -> bool:
    """Of a true array, which asks for the bare values, and takes no floats."""
    chooser = current_assumptions().chooser
    return chooser is not None and chooser.is_looking_up()


def _with_stand_in(unknown: Any, value: Any) -> Any:
    if isinstance(unknown, Unknown):
        unknown.stand_in = value if isinstance(unknown, UnknownArray) else value.item()  # type: ignore[attr-defined]
    return unknown


def _any_index(index: Any) -> Any:
    """An unknown index: the result's shape depends only on how many elements it selects."""
    if isinstance(index, UnknownArray) and index.dtype.kind == "b":
        return _with_assumed_count("indexing with a mask", index, index.origin)
    return np.broadcast_to(0, index.shape) if isinstance(index, UnknownArray) else _ones(index) * 0
