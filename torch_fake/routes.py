"""`torch_fake.route_of`: all that applies to an operator."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch_fake._torch.classes import OpOverloadPacket
from torch_fake._torch.custom_ops import registered_fake_kernel
from torch_fake._torch.decompositions import decomposition_table
from torch_fake._torch.dispatcher import OpOverload, has_kernel
from torch_fake.costs.records import UNKNOWN, Cost, cost_of
from torch_fake.cuda.overrides.registry import load_overrides
from torch_fake.engine import overrides
from torch_fake.engine.inference.fallback import depends_on_data
from torch_fake.engine.inference.kernels import has_meta_kernel
from torch_fake.engine.operators import Operator, operator_for, user_rule
from torch_fake.mode import load_everything


class Route(NamedTuple):
    """`kind` is what answers: "user rule", "composite", "handler", "rule", "fake kernel", "mutation only",
    "meta kernel", "decomposition", "fallback" or "unsupported".

    Attributes:
        steps: our functions on the way, in order: handlers, checks, rules and checks of known values.
        overrides: our functions that come first, above autograd, and may call other ops instead, as CUDA does.
        cost: its cost record, or None if it has none of its own.
    """

    kind: str
    steps: tuple[str, ...]
    overrides: tuple[str, ...] = ()
    cost: Cost | None = None

    def __str__(self) -> str:
        lines = [f"{self.kind} ({', '.join(self.steps)})" if self.steps else self.kind]
        lines += [f"overrides: {', '.join(self.overrides)}"] * bool(self.overrides)
        return "\n".join(lines + [f"cost: {self.cost}"] * (self.cost is not None))


def route_of(op: Any) -> Route:
    """The route that an overload takes on a cache miss. A packet stands for its default overload."""
    load_everything()
    func = getattr(op, "_opoverload", op)
    if isinstance(func, OpOverloadPacket):
        if "default" not in func.overloads():
            raise TypeError(f"{func} has no default overload. Name one of: {', '.join(func.overloads())}")
        func = func.default
    if not isinstance(func, OpOverload):
        raise TypeError(f"route_of takes an operator of torch.ops, not {op!r}")
    load_overrides()
    record = operator_for(func)
    above, cost = _names(overrides.overrides_of(func)), None if cost_of(record) is UNKNOWN else cost_of(record)
    if user_rule(func) is not None:
        return Route("user rule", (), above, cost)
    functions = [entry.function for entry in record.handlers] + record.checks + record.rules + record.value_checks
    return Route(_kind(record), _names(functions), above, cost)


def _names(functions: Iterable[Callable[..., Any]]) -> tuple[str, ...]:
    return tuple(f"{each.__module__.removeprefix('torch_fake.')}.{each.__name__}" for each in functions)


def _kind(op: Operator) -> str:
    always = next((entry for entry in op.handlers if entry.when is None), None)
    if always is not None:
        return "composite" if always.reason == "composite" else "handler"
    if registered_fake_kernel(op.func) is not None:
        return "fake kernel"
    if any(function.__name__ != "library_fake_kernel" for function in op.rules):
        return "rule"
    if not op.is_aten and op.written_names and not op.func._schema.returns:
        return "mutation only"
    if has_meta_kernel(op):
        return "meta kernel"
    if op.func in decomposition_table:
        return "decomposition"
    runs = has_kernel(op.func, "CPU", "CompositeExplicitAutograd") and not depends_on_data(op)
    return "fallback" if runs else "unsupported"
