"""`torch.cond` in a trace: one node, with a graph for each side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_fake._torch import pytree
from torch_fake._torch.compiler import without_top_dispatch_mode
from torch_fake.compiler.graph.graphs import GraphBuilder
from torch_fake.compiler.graph.recorder import Recorder, Slot
from torch_fake.compiler.graph.session import Session
from torch_fake.engine.diagnostics.errors import UnsupportedOperatorException, describe, explain


class _Branch(Recorder):
    """Every tensor from outside becomes an input, whether it is an operand or is captured."""

    def __init__(self, session: Session, outer: Recorder, inputs: dict[int, Tensor]) -> None:
        super().__init__(session.mode, session.locator, session.fake_for)
        self.decompositions, self.detaches = outer.decompositions, outer.detaches
        self.inputs, self.input_slots = inputs, dict[int, Slot]()

    def slot_of(self, fake: Tensor) -> Slot:
        if id(fake) not in self._slots:
            self.inputs[id(fake)], self.input_slots[id(fake)] = fake, self.bind(fake)
        return super().slot_of(fake)

    def build(self, outputs: list[Slot]) -> torch.fx.GraphModule:
        builder = GraphBuilder(self, self.locator.here())
        for key, fake in self.inputs.items():
            builder.placeholder("operand", self.input_slots.get(key) or Slot(fake))
        return builder.finish(tuple(outputs))


def record_cond(session: Session, predicate: Any, sides: Sequence[Callable[..., Any]], operands: Sequence[Any]) -> Any:
    inputs: dict[int, Tensor] = {}
    with without_top_dispatch_mode() as outer:
        branches, results = [_Branch(session, outer, inputs) for _ in sides], []
        for branch, side in zip(branches, sides, strict=True):
            with branch, session:
                results.append(pytree.tree_flatten(side(*operands)))
        (firsts, structure), (seconds, other_structure) = ((session.swap(leaves), spec) for leaves, spec in results)
        if structure != other_structure or not all(map(_are_alike, firsts, seconds)):
            problem = "the two sides of torch.cond must give tensors of the same shapes, dtypes and devices."
            raise UnsupportedOperatorException(explain(problem, f"{describe(firsts)} against {describe(seconds)}"))
        slots = [list(map(branch.slot_of, leaves)) for branch, leaves in zip(branches, (firsts, seconds), strict=True)]
        graphs = [branch.build(outputs) for branch, outputs in zip(branches, slots, strict=True)]
        merged = tuple(
            torch.where(a.new_empty((), dtype=torch.bool), a, b) for a, b in zip(firsts, seconds, strict=True)
        )
    outer.record(torch.ops.higher_order.cond, (session.swap(predicate), *graphs, list(inputs.values())), {}, merged)
    return pytree.tree_unflatten(merged, structure)


def _are_alike(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
