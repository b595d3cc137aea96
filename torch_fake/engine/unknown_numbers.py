"""Numbers that a program has read from unknown data. They can be added up and logged, and print as `?`."""

from __future__ import annotations

import operator
import re
import struct
from collections.abc import Callable
from math import isfinite, isnan
from numbers import Real
from typing import Any

from torch_fake.engine.activation import this_thread
from torch_fake.engine.arguments import map_instances, tensors_in
from torch_fake.engine.assumptions import FINITE, Assumptions
from torch_fake.engine.contents import Origin
from torch_fake.engine.errors import DataDependentOutputException, explain

# Where Python strips the class, this NaN is left. Arithmetic keeps its payload, and float16 is wide enough for it.
MARK_BITS, MARK_MASK = 0x7FFD_5400_0000_0000, 0x7FFF_FFFF_FFFF_FFFF
MARK: float = struct.unpack("d", struct.pack("Q", MARK_BITS))[0]
COMPUTED = "a number computed from unknown data"

_ALIGNMENT_AND_WIDTH = re.compile(r"(?:(.)?([<>^=]))?[-+ ]?z?#?0?(\d*)")
_ELEMENTWISE = {
    "add", "sub", "mul", "div", "truediv", "true_divide", "floordiv", "floor_divide", "mod", "remainder", "pow",
    "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "fill", "masked_fill", "clamp", "where",
}  # fmt: skip
_FROM_A_NUMBER = Origin("an unknown Python number")


def is_marked(value: object) -> bool:
    """Whether this is an unknown number, or the NaN that is left of one."""
    if not isinstance(value, float) or not isnan(value):
        return False
    return struct.unpack("Q", struct.pack("d", value))[0] & MARK_MASK == MARK_BITS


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


def _arithmetic(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: UnknownNumber, other: Any) -> Any:
        if not isinstance(other, Real):
            return NotImplemented
        result = function(_sample(other), _sample(self)) if reflected else function(_sample(self), _sample(other))
        is_settled = function in (operator.add, operator.sub) or isnan(result) if type(result) is float else False
        if is_settled and not isfinite(result) and not is_marked(result):
            return result
        return UnknownNumber(type(result) if type(result) in (bool, int) else float, self.origin)

    return method


def _both_ways(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _arithmetic(function), _arithmetic(function, reflected=True)


def _comparison(function: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    def method(self: UnknownNumber, other: Any) -> Any:
        if not isinstance(other, Real):
            return NotImplemented
        if other is self or (isinstance(other, float) and not isfinite(other) and not is_marked(other)):
            current_assumptions().note(FINITE)
            return function(_sample(self), _sample(other))
        if self.assumed is not None and not is_marked(other):
            return function(self.assumed, other)
        return UnknownNumber(bool, self.origin)

    return method


class UnknownNumber(float):
    """A finite bool, int or float. All three are floats underneath, since only a float can hold NaN."""

    __slots__ = ("assumed", "kind", "origin")
    kind: type
    origin: str
    assumed: int | None

    def __new__(cls, kind: type = float, origin: str = COMPUTED) -> UnknownNumber:
        number = super().__new__(cls, MARK)
        number.kind, number.origin, number.assumed = kind, origin, None
        return number

    def __reduce__(self) -> Any:
        return UnknownNumber, ()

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
            raise needs_value(self.origin, branch=True, assumptions=assumptions)
        return truth

    def __int__(self) -> int:
        if self.kind is bool:
            return int(bool(self))
        assumptions = current_assumptions()
        number = assumptions.number(whole=self.kind is int) if self.assumed is None else self.assumed
        if number is None:
            raise needs_value(self.origin, branch=False, assumptions=assumptions)
        if self.kind is int:
            self.assumed = int(number)  # a dict compares a key after it has hashed it
        return int(number)

    def __index__(self) -> int:
        operator.index(_sample(self))
        return int(self)

    def __hash__(self) -> int:
        return id(self) if self.kind is float else hash(int(self))

    def __round__(self, digits: Any = None) -> Any:
        return UnknownNumber(int if digits is None else self.kind, self.origin)

    def __trunc__(self) -> Any:
        return UnknownNumber(int, self.origin)

    def __abs__(self) -> Any:
        return UnknownNumber(float if self.kind is float else int, self.origin)

    def __invert__(self) -> Any:
        """A bool is taken for numpy's, whose `~` means `not`."""
        if self.kind is float:
            raise TypeError("bad operand type for unary ~: 'float'")
        return UnknownNumber(self.kind, self.origin)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def is_integer(self) -> Any:
        return self.kind is not float or UnknownNumber(bool, self.origin)

    def item(self) -> UnknownNumber:
        """It also stands for numpy's scalars, which have this."""
        return self

    def astype(self, dtype: Any) -> Any:
        from torch_fake.engine.unknown_arrays import unknown_array

        return unknown_array((), dtype, self.origin).item()

    tolist = item
    __floor__ = __ceil__ = __trunc__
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
        from torch_fake.engine.unknown_arrays import apply_ufunc

        return apply_ufunc(*args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        from torch_fake.engine.unknown_arrays import apply_function

        return apply_function(function, args, kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Elementwise ops need only the number's type. Elsewhere an integer may be a size or an index."""
        name = getattr(func, "__name__", "").strip("_")
        if name == "setitem" and isinstance(args[2], cls):
            func(args[0], map_instances(cls, _plain, args[1]), _sample(args[2]))
            return forget_values(args[0])
        is_elementwise = name in _ELEMENTWISE or (name[:1] in "ri" and name[1:] in _ELEMENTWISE)
        args, kwargs = map_instances(cls, _sample if is_elementwise else _plain, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if is_elementwise:
            forget_values(result)
        return result


def literal_of(make: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`torch.tensor(data)` and the like, which would take unknown integers for NaN."""
    if not args or not current_assumptions().healthy or not holds_unknown(args[0]):
        return make(*args, **options)
    tensor = make(map_instances(UnknownNumber, _sample, args[0]), *args[1:], **options)
    forget_values(tensor)
    return tensor


def holds_unknown(data: Any) -> bool:
    if not isinstance(data, (list, tuple)):
        return isinstance(data, UnknownNumber)
    kinds = set(map(type, data))
    return UnknownNumber in kinds or (not kinds.isdisjoint((list, tuple)) and any(map(holds_unknown, data)))


def forget_values(result: Any) -> None:
    for tensor in tensors_in((result,)):
        if hasattr(tensor, "_contents"):
            tensor._contents.forget(_FROM_A_NUMBER)


def _plain(number: UnknownNumber) -> Any:
    return MARK if number.kind is float else number.kind(number)
