"""Holding a rule's formulas against the static rules, at the example and at the sizes where they might part."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import SymInt

from torch_fake._torch.symbolic import bounds
from torch_fake.engine.inference.outcomes import Call, Outcome
from torch_fake.symbolic.environment import symbols_of
from torch_fake.symbolic.formulas import Point, holds
from torch_fake.symbolic.inference.examples import Agreement, Example, Mismatch
from torch_fake.symbolic.inference.proofs import Proof, Strategy
from torch_fake.symbolic.inference.trials import Trial, Undecided, broken_at
from torch_fake.symbolic.nodes import Node
from torch_fake.symbolic.special_cases import coincidences, usual_answer

_MAX_PROBES = 32
_MAX_VARIED = 16  # symbols; each costs a run of the static rule
_TRIAL_SIZES_FOR_DATA = (5, 4, 6, 8, 12, 24, 64, 3, 2, 1)


class Verdict(NamedTuple):
    trial: Trial
    outcome: Outcome
    size_doubts: list[Node]  # those that sizes or errors do depend on
    layout_doubts: list[Node]


class Prober:
    def __init__(self, call: Call, sizes: list[Any]) -> None:
        self.call, self.sizes, self.env = call, sizes, sizes[0].node.shape_env
        self.symbols = symbols_of(self.env)
        self.questions = self.symbols.questions
        self.free = sorted(_symbols_in(sizes), key=lambda symbol: symbol.name)
        hints = self.questions.example()
        self.depends_on_data = any(symbol not in hints for symbol in self.free)
        # In terms of the symbols that are left, or `m == n` would rule out every size at which only one has moved.
        self.facts = [self.env.replace(fact) for fact in self.questions.facts_about(self.free)]
        self._examples: dict[Any, Example] = {}
        self.point = self._example_point(hints)

    def at(self, point: Point) -> Example:
        key = tuple([point[symbol] for symbol in self.free])
        if key not in self._examples:
            self._examples[key] = Example(self.call, point)
        return self._examples[key]

    def _example_point(self, hints: Point) -> Point:
        """The hints, and for each symbol that has none, some value that it could have."""
        placement = [size for tensor in self.call.inputs for size in (tensor.storage_offset(), tensor._contents.nbytes)]
        unhinted = _symbols_in([*self.sizes, *placement]) - hints.keys()
        if not unhinted:
            return hints
        points = [{**hints, **{each: self._clamp(n, each) for each in unhinted}} for n in _TRIAL_SIZES_FOR_DATA]
        return next(filter(self._is_possible, points), points[0])

    def _clamp(self, value: int, symbol: Any) -> int:
        low, high = bounds(self.env, symbol)
        value = value if low is None else max(value, low)
        return value if high is None else min(value, high)

    def _is_possible(self, point: Point) -> bool:
        is_in_range = all(self._clamp(point[symbol], symbol) == point[symbol] for symbol in self.free)
        return is_in_range and all(holds(fact, point) for fact in self.facts if fact.free_symbols <= point.keys())

    def _passes(self, point: Point, trial: Trial) -> bool:
        return not broken_at(point, trial.conditions) and self._is_possible(point)

    def judge(self, trial: Trial, symbolic: Outcome, strategy: Strategy) -> Verdict:
        """Raises `Mismatch` if the formulas cannot be used."""
        reference = self.at(self._reference_point(trial))
        if trial.assertions or (reference.error is not None and self.depends_on_data):
            return Verdict(trial, symbolic, [], [])
        if reference.error is not None:
            raise Mismatch
        outcome, relaid = reference.with_formulas(symbolic)
        if relaid:  # eager's choice of layout goes by the order of strides, and by which sizes are 1
            if not self.depends_on_data and broken_at(reference.point, trial.doubts):
                raise Mismatch
            trial.run(lambda: [bool(size != 1) for size in self.sizes if isinstance(size, SymInt)])
        verdict = Verdict(trial, outcome, [], [])
        for point in (
            self.point,
            *self._tiny_sizes(trial, reference.point),
            *self._coincidences(trial, reference.point),
        ):
            if broken_at(point, trial.doubts) and self._passes(point, trial):
                self._probe(verdict, point)
        if not (self.call.op.is_pointwise or self.depends_on_data or len(self.free) > _MAX_VARIED):
            self._add_missed_conditions(verdict, reference.point)
        self._keep_unproved(verdict, Proof(self, strategy, verdict, reference.point))
        return verdict

    def _keep_unproved(self, verdict: Verdict, proof: Proof) -> None:
        """Samples can only refute. A usual answer goes unguarded where the formulas are proved to hold without it."""
        for doubt in sorted(verdict.trial.doubts, key=_complexity):
            if doubt not in verdict.size_doubts and doubt not in verdict.trial.conditions:
                for condition, agreement in proof.gaps(doubt):
                    if agreement is Agreement.UNPROVED:
                        self._guard_sizes(verdict, condition)
                    else:
                        verdict.layout_doubts.append(condition)

    def _reference_point(self, trial: Trial) -> Point:
        """The example, moved away from tiny sizes if the trial has taken it to have none."""
        if not broken_at(self.point, trial.doubts) and all(self.point[symbol] > 1 for symbol in self.free):
            return self.point
        point = {
            **self.point,
            **{each: self._clamp(max(self.point[each], trial.threshold), each) for each in self.free},
        }
        return point if self._passes(point, trial) else self.point

    def _tiny_sizes(self, trial: Trial, reference: Point) -> list[Point]:
        asked = set().union(*[node.expr.free_symbols for node in trial.doubts if usual_answer(node)])
        symbols = [symbol for symbol in self.free if symbol in asked]
        choices = [[reference[each], *range(bounds(self.env, each)[0], trial.threshold)] for each in symbols]
        choices = [list(dict.fromkeys(values)) for values in choices]
        grid = list(itertools.islice(itertools.product(*choices), _MAX_PROBES + 1))
        if len(grid) > _MAX_PROBES:
            usual = grid[0]
            grid = [(*usual[:i], value, *usual[i + 1 :]) for i, values in enumerate(choices) for value in values[1:]]
        return [{**reference, **dict(zip(symbols, values, strict=True))} for values in grid]

    def _coincidences(self, trial: Trial, reference: Point) -> Iterator[Point]:
        for node, answer in trial.doubts.items():
            if usual_answer(node) is None:
                points = list(coincidences(node, reference))
                if not points and self.questions.in_example(node) is answer:  # nowhere to look, so it is guarded
                    trial.conditions[node] = answer
                yield from points

    def _probe(self, verdict: Verdict, point: Point) -> None:
        broken = broken_at(point, verdict.trial.doubts)
        if any(node in verdict.size_doubts for node in broken):
            return
        agreement = self.at(point).agreement(verdict.outcome)
        if agreement is Agreement.FULL:
            return
        culprit = min(broken, key=_complexity)
        is_tolerable = agreement is Agreement.SIZES_ONLY and self.questions.has_tiny_hint(culprit)
        if point is self.point and not self.depends_on_data and not is_tolerable:
            raise Mismatch
        if agreement is Agreement.SIZES_ONLY:
            if not any(node in verdict.layout_doubts for node in broken):
                verdict.layout_doubts.append(culprit)
            return
        if self.questions.in_example(culprit) is None and agreement is Agreement.NONE:
            raise Undecided(culprit)
        self._guard_sizes(verdict, culprit)

    def _guard_sizes(self, verdict: Verdict, doubt: Node) -> None:
        if self.questions.in_example(doubt) is (not verdict.trial.doubts[doubt]):
            raise Mismatch
        verdict.size_doubts.append(doubt)

    def _add_missed_conditions(self, verdict: Verdict, reference: Point) -> None:
        """Many meta kernels check less than eager does. Each symbol is moved up by one, and down to its bound."""
        trial = verdict.trial

        def agrees(value: int, *moved: Any) -> bool | None:
            """None where the guards rule such sizes out."""
            point = {**reference, **dict.fromkeys(trial.tied_to(moved), value)}
            if broken_at(point, trial.doubts) or not self._passes(point, trial):
                return None
            return self.at(point).agreement(verdict.outcome) in (Agreement.FULL, Agreement.SIZES_ONLY)

        def holds_at(symbol: Any, value: int) -> bool:
            return bool(agrees(value, symbol))

        for symbol in self.free:
            value, size_of = reference[symbol], self.symbols.size_of
            if agrees(value + 1, symbol) is False:
                equals = [other for other in self.free if other != symbol and reference[other] == value]
                partner = next((other for other in equals if agrees(value + 1, symbol, other)), None)
                self._require(
                    trial, size_of(symbol) <= value if partner is None else size_of(symbol) == size_of(partner)
                )
            low = max(bounds(self.env, symbol)[0] or 0, trial.threshold if trial.doubts else 0)
            if low < value and agrees(low, symbol) is False:
                steps = bisect.bisect_left(range(low, value), True, key=functools.partial(holds_at, symbol))
                self._require(trial, size_of(symbol) >= low + steps)

    def _require(self, trial: Trial, condition: Any) -> None:
        if not self.questions.in_example(condition.node):
            raise Mismatch
        trial.conditions[condition.node] = True

    def sizes_behind_the_error(self) -> list[Any]:
        """The symbols for which the next size up would not raise."""
        lifting = [each for each in self.free if self.at({**self.point, each: self.point[each] + 1}).error is None]
        return [self.symbols.size_of(symbol) for symbol in lifting]


def _complexity(node: Node) -> tuple[int, int]:
    return len(node.expr.free_symbols), node.expr.count_ops()


def _symbols_in(sizes: list[Any]) -> set[Any]:
    return set().union(*[size.node.expr.free_symbols for size in sizes if type(size) is not int])
