"""The private parts of torch's `ShapeEnv`. Importing this loads sympy."""

from collections.abc import Callable, Container, Iterator, Mapping
from types import FrameType
from typing import Any

import sympy
import torch
from torch import SymInt
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import ShapeEnv, ShapeGuard, ValueRangesSLoc
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

Bounds = tuple[Any, Any]  # integers, or None for no bound

is_suppressed = ShapeEnv._suppress_guards_tls

_mode_in, _PROXY = torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.PROXY
_pre_dispatch_modes = vars(torch._ops.mode_stack_state_for_pre_dispatch())["_ModeStackStateForPreDispatch__infra_modes"]


def is_tracing() -> bool:
    """Whether `make_fx` records arithmetic on symbols. torch's own test takes five times as long."""
    return _mode_in(_PROXY) is not None or _pre_dispatch_modes[0] is not None


class _SizeName(str):
    """torch tells a symbol's kind from `name.lower()`'s first letter, and would take "units" for an unbacked one."""

    def lower(self) -> str:
        return "s" + super().lower()


def declare_symbol(env: ShapeEnv, name: str, hint: int, low: int, high: int | None) -> sympy.Symbol:
    """What `create_symbol` does, but under the given name and whatever the hint is."""
    symbol = sympy.Symbol(_SizeName(name), integer=True, **{"positive" if low > 0 else "nonnegative": True})
    where = env._get_sloc()
    env.backed_var_to_val[symbol] = sympy.Integer(hint)
    env.var_to_range[symbol] = ValueRanges(low, int_oo if high is None else high)
    env.var_to_range_sloc[symbol] = ValueRangesSLoc(where, where)
    env.var_to_sources[symbol] = [ConstantSource(name)]
    env.source_to_var[name] = symbol
    if name[0] == "s" and name[1:].isdecimal():
        env.unique_ids.add(int(name[1:]))  # torch's own symbols must not take the name
    return symbol


def hints(env: ShapeEnv) -> dict[sympy.Symbol, Any]:
    return env.backed_var_to_val


def bounds(env: ShapeEnv, symbol: sympy.Symbol) -> Bounds:
    limits = env.var_to_range[symbol]
    low, high = (int(limit) if limit.is_Integer else None for limit in (limits.lower, limits.upper))
    return low, high


def ranges_of(env: ShapeEnv, expr: Any) -> dict[sympy.Symbol, Bounds]:
    return {symbol: bounds(env, symbol) for symbol in expr.free_symbols}


def provable(env: ShapeEnv, expr: Any, ranges: Mapping[sympy.Symbol, Bounds] | None = None) -> Any:
    """The one value that the environment's facts, or else just the given ranges, leave for `expr`; or None."""
    options = {}
    if ranges is not None:
        limits = [(each, ValueRanges(low, int_oo if high is None else high)) for each, (low, high) in ranges.items()]
        options = {"axioms": (), "var_to_range": tuple(limits)}
    value = env._maybe_evaluate_static(expr, **options)
    if value is None or value.is_Integer:
        return value if value is None else int(value)
    return bool(value) if value.is_Boolean else float(value)


def state_of(env: ShapeEnv) -> Any:
    """Changes whenever the environment learns something."""
    return len(env.axioms), env._version_counter


def forward_questions(env: ShapeEnv, ask: Callable[[Any, bool | None], Any]) -> None:
    """Python's `guard_or_false` and `int()` go to the environment and not to the node."""

    def evaluate_sym_node(node: Any, size_oblivious: bool = False, fallback_value: bool | None = None) -> Any:
        if size_oblivious or node.is_nested_int():
            return type(env).evaluate_sym_node(env, node, size_oblivious, fallback_value)
        return ask(node, fallback_value)

    vars(env)["evaluate_sym_node"] = evaluate_sym_node


def add_guard_only(env: ShapeEnv, condition: Any) -> int:
    """A guard from which the environment concludes nothing. Gives its position in the list."""
    env.guards.append(ShapeGuard(condition, env._get_sloc(), False))
    return len(env.guards) - 1


def recorded_assertions(env: ShapeEnv, about: list[sympy.Symbol] | None = None) -> Iterator[tuple[Any, str]]:
    """The condition and the "file:line" of each assertion about data. Each is filed under its newest symbol."""
    for symbol in env.deferred_runtime_asserts if about is None else about:
        for assertion in env.deferred_runtime_asserts.get(symbol, ()):
            yield assertion.expr, assertion.msg


def blame_frames(env: ShapeEnv, find_frame: Callable[[], FrameType]) -> None:
    """Guards keep the line of the frame that this finds."""
    vars(env)["_get_user_frame"] = find_frame


def recorded_guards(env: ShapeEnv, skipped: Container[int]) -> Iterator[tuple[Any, str, int]]:
    """The condition, file and line of each guard."""
    for position, guard in enumerate(env.guards):
        if position not in skipped:
            yield guard.expr, *_file_and_line(guard.sloc)


def _file_and_line(sloc: Any) -> tuple[str, int]:
    frame = sloc.framework_loc
    return getattr(frame, "filename", str(frame)), getattr(frame, "lineno", 0)


def bound_unbacked(size: SymInt, low: int, high: int | SymInt | None) -> None:
    """Constrain an unbacked size's range. The op that made it guarantees this, so no run-time assertion is added."""
    env, symbol = size.node.shape_env, size.node.expr
    if isinstance(high, SymInt):
        env.axioms.update(dict(env.get_implications(sympy.Le(symbol, high.node.expr))))
        upper = env.bound_sympy(high.node.expr).upper
        high = int(upper) if upper.is_Integer else None
    env._constrain_range_for_size(symbol, low, high)
