"""The named symbols of one shape environment."""

from __future__ import annotations

import itertools
import keyword
import re
from typing import Any, NamedTuple

from torch import SymBool, SymFloat, SymInt
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch_fake._torch.symbolic import blame_frames, declare_symbol, hints
from torch_fake.engine.diagnostics.frames import Line, user_frame, user_line
from torch_fake.symbolic.formulas import evaluate, to_python
from torch_fake.symbolic.questions import Questions
from torch_fake.symbolic.rules.broadcasts import retry_broadcasts

_SYMBOLIC: dict[type, Any] = {int: SymInt, float: SymFloat, bool: SymBool}
_UNBACKED_NAME = re.compile(r"(u|zuf)\d+")


class Declared(NamedTuple):
    size: SymInt
    hint: int
    low: int
    high: int | None
    line: Line


class Symbols:
    """Lives on its `ShapeEnv`, so that modes which share one share their names too."""

    def __init__(self, env: ShapeEnv) -> None:
        self.env = env
        self.declared: dict[str, Declared] = {}
        self.questions = Questions(env)
        self._numbers = itertools.count()
        blame_frames(env, user_frame)

    def declare(self, name: str, hint: int, low: int = 1, high: int | None = None) -> SymInt:
        """Saying the same again gives the same symbol."""
        _require_valid(name, hint, low, high)
        if name in self.declared:
            earlier = self.declared[name]
            if earlier[1:4] != (hint, low, high):
                raise ValueError(
                    f"{name!r} already has hint={earlier.hint}, min={earlier.low}, max={earlier.high}. "
                    "Give a different size another name."
                )
            return earlier.size
        if self._is_taken(name):
            raise ValueError(f"the shape environment already has a symbol called {name!r}; choose another name")
        size = self.own(self.env.create_symintnode(declare_symbol(self.env, name, hint, low, high), hint=hint))
        if hint == 1:
            retry_broadcasts()
        self.declared[name] = Declared(size, hint, low, high, user_line())
        return size

    def named(self, name: str, hint: int) -> SymInt:
        """The symbol for a dimension of this size, with whatever range it has been given before."""
        earlier = self.declared.get(name)
        return self.declare(name, hint, *(earlier[2:4] if earlier else (min(hint, 1), None)))

    def own(self, symbol: Any) -> Any:
        """The same SymInt, SymFloat or SymBool, with a node that remembers its arithmetic."""
        return type(symbol)(self.questions.nodes.own(symbol.node))

    def size_of(self, symbol: Any) -> SymInt:
        return self.own(self.env.create_symintnode(symbol, hint=int(hints(self.env)[symbol])))

    def formula(self, expr: Any, kind: type) -> Any:
        """The SymInt, SymFloat or SymBool for an expression, or a plain number if it has no symbols."""
        if not expr.free_symbols:
            return kind(to_python(expr))
        example = self.questions.example()
        hint = kind(evaluate(expr, example)) if expr.free_symbols <= example.keys() else None
        return _SYMBOLIC[kind](self.questions.nodes.own(SymNode(expr, self.env, kind, hint)))

    def stand_for_data(self, symbol: Any, origin: str) -> Any:
        self.questions.origins.update(dict.fromkeys(symbol.node.expr.free_symbols, origin))
        return self.own(symbol)

    def unused_name(self) -> str:
        return next(name for number in self._numbers if not self._is_taken(name := f"s{number}"))

    def _is_taken(self, name: str) -> bool:
        return any(symbol.name == name for symbol in hints(self.env))


def _require_valid(name: str, hint: int, low: int, high: int | None) -> None:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f'a symbol\'s name must be an identifier, such as "batch", not {name!r}')
    if _UNBACKED_NAME.fullmatch(name):
        raise ValueError(f"names like {name!r} are kept for sizes that depend on data")
    if type(hint) is not int or type(low) is not int or not (high is None or type(high) is int):
        raise TypeError(f"the hint, min and max of {name!r} must be integers, not {hint!r}, {low!r} and {high!r}")
    if low < 0:
        raise ValueError(f"{name!r} is a size, so its min cannot be {low}")
    if hint < low or (high is not None and hint > high):
        raise ValueError(f"the hint of {name!r} is {hint}, which is outside min={low}, max={high}")


def symbols_of(env: ShapeEnv) -> Symbols:
    if "_torch_fake" not in vars(env):
        vars(env)["_torch_fake"] = Symbols(env)
    return vars(env)["_torch_fake"]
