"""Running a rule on symbols without yet guarding on what it asks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

import sympy

from torch_fake.engine.operators import Operator
from torch_fake.symbolic.formulas import Point, evaluate
from torch_fake.symbolic.nodes import Node
from torch_fake.symbolic.questions import Questions
from torch_fake.symbolic.special_cases import is_coincidence, usual_answer

_INEQUALITIES = (sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge)
_EQUAL_IF = {True: sympy.Eq, False: sympy.Ne}
_MAX_TIMES_ASKED = 1000  # a wrong usual answer can keep a loop such as `while x.dim() > 1: x.squeeze(-1)` from ending


class Undecided(Exception):
    """A rule has asked what only data could tell."""

    def __init__(self, node: Node) -> None:
        self.node = node


class Trial:
    """Special cases are taken not to apply, except those in `granted`."""

    def __init__(self, questions: Questions, granted: Collection[Any] | None, example: Point | None = None) -> None:
        self._point = example  # sizes that answer in place of the hints
        self.questions, self.granted = questions, granted  # None grants all that apply to the example
        self.conditions: dict[Node, Any] = {}  # answered as in the example
        self.doubts: dict[Node, bool] = {}  # given the usual answer
        self.assertions: dict[Node, bool] = {}  # about data
        self._times_asked: Counter[Node] = Counter()
        self.threshold = 2  # sizes from here on are not tiny

    def run(self, work: Callable[[], Any]) -> Any:
        self.questions.thread.trial = self
        try:
            return work()
        finally:
            self.questions.thread.trial = None

    def answer(self, node: Node, default: bool | None) -> Any:
        if node in self.assertions:
            return self.assertions[node]
        example = self._in_example(node)
        if example is None and (proven := self.questions.proven(node)) is not None:
            return proven
        usual = self._usual_answer(node)
        if usual is not None and self.granted is not None and subject_of(node) not in self.granted:
            self._times_asked[node] += 1
            if self._times_asked[node] > _MAX_TIMES_ASKED:
                raise RuntimeError(f"the rule loops until {node} changes")
            return self.doubts.setdefault(node, usual)
        if example is not None:
            return self.conditions.setdefault(node, example)
        if usual is not None:
            return self.assertions.setdefault(node, not usual)
        if default is None:
            raise Undecided(node)
        return default

    def _in_example(self, node: Node) -> Any:
        example = self.questions.in_example(node)
        return example if example is None or self._point is None else node.pytype(evaluate(node.expr, self._point))

    def _usual_answer(self, node: Node) -> bool | None:
        if (usual := usual_answer(node)) is not None:
            self.threshold = max(self.threshold, usual.threshold)
            return usual.answer
        return type(node.expr) is sympy.Ne if is_coincidence(node) else None

    def expect(self, node: Node) -> bool:
        if (example := self._in_example(node)) is not None:
            return self.conditions.setdefault(node, example)
        proven = self.questions.proven(node)
        return self.assertions.setdefault(node, True) if proven is None else proven

    def suspects(self) -> list[Node]:
        """The usual answers that may be why the rule failed, in the order asked."""
        found = [(node, answer, self.questions.in_example(node)) for node, answer in self.doubts.items()]
        return [
            node
            for node, answer, example in found
            if example is (not answer) or (example is None and usual_answer(node) is None)
        ]

    def tied_to(self, symbols: Collection[Any]) -> set[Any]:
        """These symbols, and those that the conditions make equal to them."""
        equations = [node.expr for node, answer in self.conditions.items() if type(node.expr) is _EQUAL_IF.get(answer)]
        pairs = [set(each.args) for each in equations if all(side.is_Symbol for side in each.args)]
        tied = set(symbols)
        while more := [pair for pair in pairs if len(pair & tied) == 1]:
            tied.update(*more)
        return tied

    def specialisations(self) -> int:
        """How many formulas the rule has turned into numbers."""
        return sum(node.pytype is not bool and self.questions.proven(node) is None for node in self.conditions)


def orders_strides(op: Operator, node: Node) -> bool:
    """A pointwise op asks which is larger only to lay out its result."""
    return op.is_pointwise and isinstance(node.expr, _INEQUALITIES)


def subject_of(node: Node) -> Any:
    """The same for `a == b` and `b != a`."""
    return frozenset(node.expr.args) if type(node.expr) in (sympy.Eq, sympy.Ne) else node.expr


def broken_at(point: Point, answers: Mapping[Node, Any]) -> list[Node]:
    return [node for node, answer in answers.items() if _value_at(node, point) != answer]


def _value_at(node: Node, point: Point) -> Any:
    try:
        return evaluate(node.expr, point)
    except ZeroDivisionError:
        return None
