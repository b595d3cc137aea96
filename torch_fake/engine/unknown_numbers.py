"""Numbers that a program has read from unknown data. They can be added up and logged, and print as `?`."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import re
import struct
from collections.abc import Callable
from numbers import Real
from typing import Any

from torch_fake.engine.arguments import map_instances, tensors_in
from torch_fake.engine.diagnostics.assumptions import FINITE, Assumptions
from torch_fake.engine.diagnostics.errors import DataDependentOutputException, explain
from torch_fake.engine.parts.contents import Origin
from torch_fake.engine.unknowns.even_spread import Spread
from torch_fake.engine.unknowns.exits import Exits, leave
from torch_fake.engine.unknowns.non_finite import NON_FINITE, add_flags, examples, flags_of_number, spread
from torch_fake.engine.unknowns.ranges import Range, combined, whole
from torch_fake.patching.activation import this_thread

# An unknown number as a plain float: a NaN with a payload that survives arithmetic and a cast to float16.
MARK_BITS, MARK_MASK = 0x7FFD_5400_0000_0000, 0x7FFF_FFFF_FFFF_FFFF
MARK: float = struct.unpack("d", struct.pack("Q", MARK_BITS))[0]
COMPUTED = "a number computed from unknown data"

_ALIGNMENT_AND_WIDTH = re.compile(r"(?:(.)?([<>^=]))?[-+ ]?z?#?0?(\d*)")
_ELEMENTWISE = {
    "add", "sub", "mul", "div", "truediv", "true_divide", "floordiv", "floor_divide", "mod", "remainder", "pow",
    "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "fill", "masked_fill", "clamp", "where",
}  # fmt: skip
_FILLS = {"full", "full_like", "new_full", "scalar_tensor"}
_KINDS = {"bool": bool, "int": int, "float": float}
_FROM_A_NUMBER = Origin("an unknown Python number")


def is_marked(value: Any) -> bool:
    """Whether this is an unknown number, or a NaN with our payload."""
    if type(value) is UnknownNumber:
        return True
    if not isinstance(value, float) or value == value:
        return False
    return struct.unpack("Q", struct.pack("d", value))[0] & MARK_MASK == MARK_BITS


def is_unknown_array(value: object) -> bool:
    return isinstance(value, Unknown) and type(value) is not UnknownNumber


def current_assumptions() -> Assumptions:
    return Assumptions() if this_thread.engine is None else this_thread.engine.assumptions


def needs_value(origin: str, *, branch: bool, assumptions: Assumptions) -> DataDependentOutputException:
    if branch:
        remedy = f"Say which way it goes with {assumptions.remedy('false')}, or keep both ways with torch.where."
    else:
        remedy = f"Give the value with {assumptions.remedy('VALUE')}, or keep it in a tensor."
    problem = "the program needs a value that fake tensors do not have."
    return DataDependentOutputException(explain(problem, origin, remedy))


def _sample(value: Any) -> Any:
    """A number of the same type, for finding the type of a result and the errors that no value would avoid."""
    return value.kind(1) if isinstance(value, UnknownNumber) else value


def flags_in(value: Any) -> int:
    """Which infinities and NaNs a number or an unknown array may be."""
    if isinstance(value, Unknown):
        return value.special
    return flags_of_number(value) & NON_FINITE if isinstance(value, float) and not is_marked(value) else 0


def _arithmetic(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: UnknownNumber, other: Any) -> Any:
        if not isinstance(other, Real):
            return NotImplemented
        result = function(_sample(other), _sample(self)) if reflected else function(_sample(self), _sample(other))
        is_settled = type(result) is float and (function in (operator.add, operator.sub) or result != result)
        if is_settled and not self.special and flags_in(result):
            return result
        kind = type(result) if type(result) in (bool, int) else float
        number = UnknownNumber(kind, self.origin, spread(self.special | flags_in(other)))
        if self.bounds is not None or function is operator.mod:
            number.bounds = combined(function, *map(_bounds_of, (other, self) if reflected else (self, other)))
        if self.stand_in is not None and (operand := getattr(other, "stand_in", other)) is not None:
            with contextlib.suppress(ArithmeticError):
                number.stand_in = function(operand, self.stand_in) if reflected else function(self.stand_in, operand)
        return number

    return method


def _bounds_of(number: Any) -> Range | None:
    if isinstance(number, UnknownNumber):
        return number.bounds
    return Range(number, number) if type(number) in (bool, int, float) and number == number else None


def _both_ways(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _arithmetic(function), _arithmetic(function, reflected=True)


def _comparison(function: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    def method(self: UnknownNumber, other: Any) -> Any:
        if not isinstance(other, Real):
            return NotImplemented
        if other is self or (flags_in(other) and not is_marked(other)):
            answers = {function(each, each if other is self else other) for each in examples(self.special)}
            if len(answers) == 1:
                current_assumptions().note(FINITE)
                return answers.pop()
        if self.assumed is not None and not is_marked(other):
            return function(self.assumed, other)
        truth = UnknownNumber(bool, self.origin)
        if (gap := self.bounds and combined(operator.sub, self.bounds, _bounds_of(other))) is not None:
            answers = {function(each, 0) for each in (gap.low, gap.high, min(max(gap.low, 0), gap.high))}
            if len(answers) == 1:
                return answers.pop()
            truth.turns = math.ceil(gap.high - gap.low) + 1
        return truth

    return method


class Unknown:
    """What unknown numbers and unknown arrays have in common. The arrays need numpy, which is optional."""

    __slots__ = ()
    origin: str
    special: int  # the infinities and NaNs that the program may have put there, as flags of `non_finite`


class UnknownNumber(Unknown):
    """A proxy that passes `isinstance` as a bool, int or float. C code has to call `__float__` or the like."""

    __slots__ = ("assumed", "bounds", "kind", "origin", "special", "stand_in", "turns", "ways")

    def __init__(self, kind: type | str = float, origin: str = COMPUTED, special: int = 0) -> None:
        self.kind: type = _KINDS[kind] if isinstance(kind, str) else kind
        self.origin, self.special = origin, special & NON_FINITE if self.kind is float else 0
        self.assumed: float | None = None
        self.ways: dict[Any, bool] | None = None  # that branches on it have taken
        self.bounds: Range | None = None
        self.stand_in: float | None = None  # for a count of choices, if those are spread evenly
        self.turns = 0  # of a comparison: how often a loop can make it before the number has crossed its range
        if not Exits.any_made:  # each write to a class empties the interpreter's caches for it
            Exits.any_made = True

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def __reduce__(self) -> Any:
        return UnknownNumber, (self.kind.__name__, COMPUTED, self.special)  # `torch.load` would refuse a type

    def __deepcopy__(self, memo: object = None) -> UnknownNumber:
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return "?"

    def __format__(self, spec: str) -> str:
        format(_sample(self), spec)
        fill, alignment, width = _ALIGNMENT_AND_WIDTH.match(spec).groups()  # type: ignore[union-attr]
        padding = " " if fill is None or fill.isdigit() else fill
        return format("?", f"{padding}{(alignment or '>').replace('=', '>')}{width}")

    def __bool__(self) -> bool:
        assumptions = current_assumptions()
        truth = assumptions.truth() if self.assumed is None else bool(self.assumed)
        if truth is None:
            self.ways = self.ways or {}
            truth = assumptions.chosen_way(self.ways, self.turns)
        if truth is None:
            raise needs_value(self.origin, branch=True, assumptions=assumptions)
        return truth

    def __int__(self) -> int:
        return self._whole(may_be_length=not (self.bounds and self.bounds.is_position))

    def _whole(self, *, may_be_length: bool) -> int:
        if self.kind is bool:
            return int(bool(self))
        assumptions = current_assumptions()
        number = assumptions.number(whole=self.kind is int) if self.assumed is None else self.assumed
        if number is None and (may_be_length or self.stand_in is not None):
            low, high, _ = self.bounds or Range(0, math.inf)
            number = assumptions.chosen_length(low, high, self.stand_in)
        if number is None:
            raise needs_value(self.origin, branch=False, assumptions=assumptions)
        if self.kind is int:
            self.assumed = int(number)  # a dict compares a key after it has hashed it
        return int(number)

    def __float__(self) -> float:
        assumptions = current_assumptions()
        number = assumptions.number(whole=self.kind is not float) if self.assumed is None else self.assumed
        if number is None:
            leave(self.origin, self.special)
        return MARK if number is None else float(number)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        from torch_fake.engine.unknowns.arrays import UnknownArray

        return UnknownArray((), self.kind, self.origin, self.special).__array__(dtype, copy)

    def __conform__(self, protocol: object) -> float:
        """sqlite3's adapter protocol."""
        return float(self)

    def __index__(self) -> int:
        operator.index(_sample(self))
        return self._whole(may_be_length=True)

    def __hash__(self) -> int:
        if self.kind is not float:
            return hash(self._whole(may_be_length=False))
        number = float(self)  # a set or a dict tells it from other numbers without comparing
        self.assumed = number if number == number else None
        return object.__hash__(self) if self.assumed is None else hash(number)

    def __round__(self, digits: Any = None) -> Any:
        return self._rounded(round) if digits is None else UnknownNumber(self.kind, self.origin, self.special)

    def __trunc__(self) -> Any:
        return self._rounded(math.trunc)

    def __floor__(self) -> Any:
        return self._rounded(math.floor)

    def __ceil__(self) -> Any:
        return self._rounded(math.ceil)

    def _rounded(self, function: Callable[[Any], int]) -> UnknownNumber:
        number = UnknownNumber(int, self.origin)
        if self.bounds is not None and self.bounds.is_finite:
            number.bounds = self.bounds._replace(low=function(self.bounds.low), high=function(self.bounds.high))
        else:
            number.bounds = whole(self.bounds)
        number.stand_in = None if self.stand_in is None else function(self.stand_in)
        number.assumed = self.assumed if self.kind is int else None
        return number

    def __abs__(self) -> Any:
        return UnknownNumber(float if self.kind is float else int, self.origin, spread(self.special))

    def __invert__(self) -> Any:
        """A bool is taken for numpy's, whose `~` means `not`."""
        if self.kind is float:
            raise TypeError("bad operand type for unary ~: 'float'")
        return UnknownNumber(self.kind, self.origin)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def as_integer_ratio(self) -> tuple[int, int]:
        assumptions = current_assumptions()
        if (number := assumptions.number(whole=self.kind is not float)) is None:
            raise needs_value(self.origin, branch=False, assumptions=assumptions)
        return number.as_integer_ratio()

    def is_integer(self) -> Any:
        return self.kind is not float or UnknownNumber(bool, self.origin)

    def item(self) -> UnknownNumber:
        """It also stands for numpy's scalars, which have this."""
        return self

    def astype(self, dtype: Any) -> Any:
        from torch_fake.engine.unknowns.arrays import UnknownArray

        return UnknownArray((), dtype, self.origin, self.special).item()

    tolist = conjugate = item
    real, imag = property(item), 0
    __neg__ = __pos__ = __abs__
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __array_ufunc__(self, *args: Any, **kwargs: Any) -> Any:
        from torch_fake.engine.unknowns.arrays import apply_ufunc

        return apply_ufunc(*args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        from torch_fake.engine.unknowns.arrays import apply_function

        return apply_function(function, args, kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Elementwise ops need only the number's type. Elsewhere an integer may be a size or an index."""
        name = getattr(func, "__name__", "").strip("_")
        special = flags_among((args, kwargs))
        if name == "setitem" and isinstance(args[2], cls):
            func(args[0], map_instances(cls, _plain, args[1]), _sample(args[2]))
            return make_unknown(args[0], special)
        is_elementwise = name in _ELEMENTWISE or (name[:1] in "ri" and name[1:] in _ELEMENTWISE)
        numbers: list[UnknownNumber] = []
        map_instances(cls, numbers.append, (args, kwargs))
        is_open = any(each.assumed is None for each in numbers) and not current_assumptions().covers_line()
        args, kwargs = map_instances(cls, _stand_in if is_elementwise else _plain, (args, kwargs or {}))
        result = func(*args, **kwargs)
        memo = getattr(getattr(result, "_contents", None), "memo", None) or {}
        # A number that counts at its largest may fill the result, as in `torch.full`.
        if is_elementwise or special or (is_open and name in _FILLS):
            make_unknown(result, spread(special))
        if Spread in memo and all(each.stand_in is not None for each in numbers):
            result._contents.memo = {Spread: memo[Spread]}
        return result


def literal_of(make: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`torch.tensor(data)` and the like, which would need the values of unknown numbers and arrays."""
    from torch_fake.engine.unknowns.shared_memory import watch_if_shared  # which builds on this module

    if not args or not current_assumptions().healthy or not holds_unknown(args[0]):
        return watch_if_shared(make(*args, **options))
    if is_unknown_array(args[0]):
        source = args[0].as_tensor()
        tensor = source.to(options.get("device") or source.device, options.get("dtype") or source.dtype)
        return tensor.requires_grad_(bool(options.get("requires_grad")))
    return tensor_of_unknowns(make, *args, **options)


def tensor_of_unknowns(make: Callable[..., Any], data: Any, /, *args: Any, **options: Any) -> Any:
    tensor = make(map_instances(Unknown, _placeholder, data), *args, **options)
    make_unknown(tensor, flags_among(data))
    return tensor


def _placeholder(unknown: Any) -> Any:
    return unknown.ones.copy() if is_unknown_array(unknown) else _sample(unknown)


def holds_unknown(data: Any) -> bool:
    """Whether this is an unknown number or array, or lists, tuples or dicts with one."""
    if not isinstance(data, (list, tuple, dict)):
        return isinstance(data, Unknown)
    items = data.values() if isinstance(data, dict) else data
    may_hold = any(issubclass(kind, (Unknown, list, tuple, dict)) for kind in set(map(type, items)))
    return may_hold and any(map(holds_unknown, items))


def flags_among(data: Any) -> int:
    if not isinstance(data, (list, tuple, dict)):
        return flags_in(data)
    return functools.reduce(operator.or_, map(flags_among, data.values() if isinstance(data, dict) else data), 0)


def with_bare_data(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """For native code that takes only true numbers and arrays, and never asks an object for its value."""
    if Exits.any_made and holds_unknown((args, options)):
        args, options = map_instances(Unknown, _bare, (args, options))
    return function(*args, **options)


def _bare(unknown: Any) -> Any:
    if is_unknown_array(unknown):
        return unknown.bare(unknown.dtype if unknown.itemsize == 1 else None, may_follow=False).copy()
    return unknown.kind(unknown) if current_assumptions().covers_line() else float(unknown)


def make_unknown(result: Any, special: int = 0) -> None:
    from torch_fake.engine.unknowns.shared_memory import SharedMemory

    for tensor in tensors_in((result,)):
        if hasattr(tensor, "_contents"):
            was_shared = tensor._contents.value is not None and tensor._contents.value.shared
            tensor._contents.forget(_FROM_A_NUMBER)
            add_flags(tensor._contents, special)
            for observer in tensor._meta.engine.observers if was_shared else ():
                if isinstance(observer, SharedMemory):
                    observer.after_write(tensor)


def _plain(number: UnknownNumber) -> Any:
    return MARK if number.kind is float else bool(number) if number.kind is bool else operator.index(number)


def _stand_in(number: UnknownNumber) -> Any:
    return _sample(number) if number.stand_in is None else number.stand_in
