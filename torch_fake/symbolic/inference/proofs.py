"""Proving, by case analysis, that a call's formulas also hold in the special cases that its rule asked about.

A case fixes one symbol to a tiny size, or makes two sizes equal. The rule runs again in it with the other symbols still
free, and has to give the same formulas. What it asks in that run opens further cases.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import sympy

from torch_fake._torch.symbolic import bounds, provable, ranges_of
from torch_fake.engine.inference.outcomes import Call, Outcome
from torch_fake.engine.parts.metadata import Size, size_key
from torch_fake.symbolic.formulas import Point, evaluate
from torch_fake.symbolic.inference.examples import (
    SYMBOLIC_TYPES,
    Agreement,
    Example,
    compared_outputs,
    has_same_storage,
    restated,
)
from torch_fake.symbolic.inference.trials import Trial, orders_strides
from torch_fake.symbolic.nodes import Node
from torch_fake.symbolic.polynomials import decide, is_polynomial
from torch_fake.symbolic.special_cases import usual_answer

if TYPE_CHECKING:
    from torch_fake.symbolic.inference.probing import Prober, Verdict

Strategy = Callable[[Call], Outcome]
Case = Mapping[sympy.Symbol, Any]  # what stands for each symbol that it fixes

_MAX_CASES = 64  # each is a run of the rule; beyond them, the guard stays


class Proof:
    def __init__(self, prober: Prober, strategy: Strategy, verdict: Verdict, reference: Point) -> None:
        self.prober, self.strategy, self.verdict, self.reference = prober, strategy, verdict, reference
        self.env, self.questions = prober.env, prober.questions
        self._results: dict[Any, Agreement] = {}

    def gaps(self, doubt: Node) -> Iterator[tuple[Node, Agreement]]:
        """For each case of the doubt that is not fully proved: a condition that rules it out, and what did hold."""
        answers = self.verdict.trial.doubts
        for case, agreement in self._gaps(doubt, answers[doubt], {}):
            condition = doubt
            if case and usual_answer(doubt) is not None:  # the doubt itself may be a long formula
                other_size = self.prober.symbols.formula(sympy.Ne(*next(iter(case.items()))), bool).node
                if self.questions.in_example(other_size) is not False or agreement is Agreement.SIZES_ONLY:
                    condition, answers[other_size] = other_size, True
            yield condition, agreement

    def _gaps(self, doubt: Node, answer: bool, outer: Case) -> Iterator[tuple[Case, Agreement]]:
        cases = [] if self._value(doubt.expr) is answer else self._cases(doubt)
        if cases is None:
            yield {}, Agreement.UNPROVED
        for case in cases or ():
            if self._value(_substituted(doubt.expr, case)) is not answer:
                whole = {**{each: _substituted(outer[each], case) for each in outer}, **case}
                agreement = self._in_case(whole)
                if agreement not in (Agreement.FULL, Agreement.SIZES_ONLY):
                    yield case, Agreement.UNPROVED
                elif agreement is Agreement.SIZES_ONLY and not self._breaks_a_layout_guard(whole):
                    yield case, agreement

    def _breaks_a_layout_guard(self, case: Case) -> bool:
        kept = [_stated(node, self.verdict.trial.doubts[node]) for node in self.verdict.layout_doubts]
        return any(self._value(_substituted(condition, case)) is False for condition in kept)

    def _cases(self, doubt: Node) -> list[Case] | None:
        """Between them they cover all sizes at which the usual answer is wrong."""
        symbols = sorted(doubt.expr.free_symbols, key=str)
        if (usual := usual_answer(doubt)) is not None:
            tiny = [(each, size) for each in symbols for size in range(bounds(self.env, each)[0], usual.threshold)]
            return [{each: sympy.Integer(size)} for each, size in tiny]
        return _solutions(doubt.expr.lhs - doubt.expr.rhs, symbols)

    def _value(self, condition: Any) -> bool | None:
        if not condition.free_symbols:
            return bool(condition)
        return decide(condition, ranges_of(self.env, condition))

    def _guarded(self, case: Case) -> Iterator[Any]:
        """What the call's guards, and earlier ones, say in this case."""
        trial = self.verdict.trial
        kept = {**trial.conditions, **{node: trial.doubts[node] for node in self.verdict.size_doubts}}
        for condition in (*(_stated(node, answer) for node, answer in kept.items()), *self.prober.facts):
            if condition.free_symbols <= {*self.prober.free}:
                yield _substituted(condition, case)
        for symbol, formula in case.items():
            low, high = bounds(self.env, symbol)
            yield from [sympy.Ge(formula, low)] if low is not None else ()
            yield from [sympy.Le(formula, high)] if high is not None else ()

    def _in_case(self, case: Case) -> Agreement:
        key = frozenset(case.items())
        if key not in self._results:
            if len(self._results) >= _MAX_CASES:
                return Agreement.UNPROVED
            try:
                self._results[key] = self._run(case)
            except Exception:  # the rule cannot take this case
                self._results[key] = Agreement.UNPROVED
        return self._results[key]

    def _run(self, case: Case) -> Agreement:
        guarded = list(self._guarded(case))
        if any(self._value(condition) is False for condition in guarded):
            return Agreement.FULL  # no sizes are in this case
        point = {**self.reference, **{symbol: evaluate(formula, self.reference) for symbol, formula in case.items()}}
        if not any(case.get(symbol, symbol).free_symbols for symbol in self.prober.free):
            return self.prober.at(point).agreement(self.verdict.outcome)
        size = functools.partial(self._size, case)
        call = restated(self.prober.call, size)
        trial = Trial(self.questions, self.verdict.trial.granted or (), example=point)
        formulas = trial.run(lambda: self.strategy(call))
        answers = trial.conditions | trial.assertions
        new = [node for node, answer in answers.items() if not self._follows(node, answer, guarded)]
        example = Example(call, point)
        if example.error is not None or not all(orders_strides(call.op, node) for node in new):
            return Agreement.UNPROVED
        agreement = self._compare(case, call, example.with_formulas(formulas)[0])
        if agreement is Agreement.UNPROVED:
            return agreement
        for doubt, answer in trial.doubts.items():
            for _, agreement in self._gaps(doubt, answer, case):
                if agreement is Agreement.UNPROVED:
                    return agreement
        return Agreement.SIZES_ONLY if new else agreement

    def _follows(self, node: Node, answer: Any, guarded: list[Any]) -> bool:
        condition = _stated(node, answer)
        known = {_normal(each) for each in guarded}
        return bool(self._value(condition) or _normal(condition) in known or provable(self.env, condition))

    def _size(self, case: Case, size: Any) -> Any:
        if not isinstance(size, SYMBOLIC_TYPES) or case.keys().isdisjoint(size.node.expr.free_symbols):
            return size
        return self.prober.symbols.formula(_substituted(size.node.expr, case), size.node.pytype)

    def _compare(self, case: Case, call: Call, outcome: Outcome) -> Agreement:
        def is_same(general: Size, special: Size) -> bool:
            first, second = _substituted(sympy.sympify(size_key(general)), case), sympy.sympify(size_key(special))
            return first == second or bool(self._value(sympy.Eq(first, second, evaluate=False)))

        if len(self.verdict.outcome.outputs) != len(outcome.outputs):
            return Agreement.UNPROVED
        agreement = Agreement.FULL
        for general, special in compared_outputs(self.prober.call, self.verdict.outcome, call, outcome):
            shape = special.meta.shape
            if len(general.meta.shape) != len(shape) or not all(map(is_same, general.meta.shape, shape)):
                return Agreement.UNPROVED
            steps = zip(shape, general.meta.stride, special.meta.stride, strict=True)
            used = [(one, other) for size, one, other in steps if size_key(size) != 1 and 0 not in map(size_key, shape)]
            pairs = [*used, (general.offset, special.offset)]
            if not has_same_storage(general, special) or not all(is_same(*pair) for pair in pairs):
                agreement = Agreement.SIZES_ONLY
        return agreement


def _solutions(difference: Any, symbols: list[Any]) -> list[Case] | None:
    """A polynomial's roots, if each can be written as one symbol in terms of the others."""
    for symbol in symbols:
        slope = sympy.diff(difference, symbol)
        if slope.is_Integer and slope != 0:
            root = sympy.expand(symbol - difference / slope)
            if root.is_Rational or is_polynomial(root):
                return [{symbol: root}] if is_polynomial(root) else []
    return None


def _stated(node: Node, answer: Any) -> Any:
    if node.pytype is not bool:
        return sympy.Eq(node.expr, answer, evaluate=False)
    return node.expr if answer else sympy.Not(node.expr)


@functools.lru_cache(maxsize=4096)
def _normal(condition: Any) -> Any:
    return condition.canonical if condition.is_Relational else condition


def _substituted(expr: Any, case: Case) -> Any:
    return _replaced(expr, tuple([each for each in case.items() if each[0] in expr.free_symbols]))


@functools.lru_cache(maxsize=16384)
def _replaced(expr: Any, replacements: tuple[tuple[Any, Any], ...]) -> Any:
    return expr.xreplace(dict(replacements))
