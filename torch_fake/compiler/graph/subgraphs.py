"""Higher-order operators in a graph: one node, with a graph for each function that it is given."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.fx import GraphModule

from torch_fake._torch import pytree
from torch_fake._torch.compiler import function_modes, set_function_modes, without_top_dispatch_mode
from torch_fake._torch.flex import flex_outputs, index_with_tensors
from torch_fake.compiler.graph.graphs import GraphBuilder
from torch_fake.compiler.graph.recorder import Recorder, Slot
from torch_fake.engine.arguments import Args, Kwargs, map_tensors, tensors_in
from torch_fake.engine.diagnostics.errors import UnsupportedOperatorException, describe, explain
from torch_fake.rules.higher_order import require_same_carry, run_directly

if TYPE_CHECKING:
    from torch_fake.compiler.graph.session import Session

Function = Callable[..., Any]
_DEPEND_ON_DATA = ("cond", "switch", "while_loop")


def record_higher_order(session: Session, op: Any, args: Args, kwargs: Kwargs) -> Any:
    """An operator that cannot be a node is replaced by the plain ones inside it, where that holds for all inputs."""
    args, record = session.swap(args), _RECORDERS.get(op.name())
    is_paused = session.recorder.is_paused
    if record is not None and not is_paused and session.keeps_higher_order(op.name()):
        with without_top_dispatch_mode() as outer, _running(session, is_the_programs=False):
            return record(_Node(session, outer, op), *args, **kwargs)
    if op.name() in _DEPEND_ON_DATA and not is_paused:
        options = "backward= or functionalize=" if op.name() == "while_loop" else "functionalize="
        _refuse(f"{op.name()} cannot be traced with {options}.", args, "Use torch.where.")
    with _running(session, is_the_programs=True):
        return run_directly(op, args, kwargs)


@contextlib.contextmanager
def _running(session: Session, *, is_the_programs: bool) -> Iterator[None]:
    """The session sees the program's calls. The work around them counts as the inside of one function of torch."""
    modes, caller = function_modes(), session.recorder.grad_mode_of_caller
    try:
        set_function_modes([*(mode for mode in modes if mode is not session), *[session] * is_the_programs])
        session.recorder.grad_mode_of_caller = None if is_the_programs else torch.is_grad_enabled()
        yield
    finally:
        set_function_modes(modes)
        session.recorder.grad_mode_of_caller = caller


def _refuse(problem: str, values: Any, remedy: str = "") -> NoReturn:
    raise UnsupportedOperatorException(explain(problem, describe(tensors_in((values,))), remedy))


def _unknown(tensor: Any) -> Any:
    """A copy that stands for any tensor of its shape."""
    copy = tensor.clone()
    copy._contents.forget(copy._contents.origin)
    return copy


def _stacked(row: Tensor | None, length: Any) -> Tensor | None:
    return None if row is None else _unknown(row.expand(length, *row.shape).contiguous())


def _one_row(tensor: Tensor) -> Tensor:
    """With the strides that the subgraph will meet."""
    row = tensor.detach().new_empty_strided(tensor.shape[1:], tensor.stride()[1:])
    return row.requires_grad_(tensor.requires_grad and torch.is_grad_enabled())


class _Subgraph(Recorder):
    """Runs a function on its parameters. Every other tensor that it uses is added to `captured`."""

    def __init__(self, node: _Node, function: Function, parameters: Sequence[Tensor]) -> None:
        session, outer, captured = node.session, node.outer, node.captured
        super().__init__(session.mode, session.locator, session.fake_for)
        self.decompositions, self.detaches, self.check = outer.decompositions, outer.detaches, outer.check
        self._parameters, self._captured = list(map(self.bind, parameters)), captured
        self._captured_slots: dict[int, Slot] = {}
        with self, _running(session, is_the_programs=True):
            leaves, self.structure = pytree.tree_flatten(function(*parameters))
        self.results = session.swap(leaves)
        if not all(each is None or isinstance(each, Tensor) for each in self.results):
            _refuse(f"a function given to {node.op.name()} must return tensors only.", self.results)
        self._outputs = tuple(None if each is None else self.slot_of(each) for each in self.results)
        if any(each._contents in self.written for each in (*parameters, *captured.values())):  # type: ignore[attr-defined]
            _refuse(f"a function given to {node.op.name()} changes its input in place.", parameters, "Clone it first.")

    def slot_of(self, fake: Tensor) -> Slot:
        if id(fake) not in self._slots:
            self._captured[id(fake)], self._captured_slots[id(fake)] = fake, self.bind(fake)
        return super().slot_of(fake)

    def build(self, *, returns_one: bool = False) -> GraphModule:
        builder = GraphBuilder(self, self.locator.here())
        for slot in self._parameters:
            builder.placeholder("argument", slot)
        for key, fake in self._captured.items():
            builder.placeholder("operand", self._captured_slots.get(key) or Slot(fake))
        return builder.finish(self._outputs[0] if returns_one else self._outputs)


class _Node:
    """One call of an operator. Its subgraphs all take the same captured tensors, after their parameters."""

    def __init__(self, session: Session, outer: Recorder, op: Any) -> None:
        self.session, self.outer, self.op = session, outer, op
        self.captured: dict[int, Tensor] = {}

    def run(self, function: Function, parameters: Sequence[Tensor], extra: Sequence[Any]) -> _Subgraph:
        return _Subgraph(self, lambda *given: self.session.call_subgraph(function, (*given, *extra)), parameters)

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return tuple(self.captured.values())

    def record(self, args: Args, results: Any) -> None:
        cuts_gradients = self.outer.detaches and not torch.is_grad_enabled()
        self.outer.record(self.op, args, {}, results, cuts_gradients=cuts_gradients)

    def finish(self, args: Args, results: Sequence[Any], like: _Subgraph) -> Any:
        self.record(args, tuple(results))
        return pytree.tree_unflatten(results, like.structure)


def _branches(node: _Node, selector: Any, functions: Sequence[Function], operands: Sequence[Any]) -> Any:
    first, *others = sides = [node.run(function, (), operands) for function in functions]
    results = first.results
    for other in others:
        if first.structure != other.structure or not all(map(_are_alike, results, other.results)):
            problem = f"the sides of {node.op.name()} must give tensors of the same shapes, dtypes and devices."
            raise UnsupportedOperatorException(
                explain(problem, f"{describe(results)} against {describe(other.results)}")
            )
        pairs = zip(results, other.results, strict=True)
        results = [torch.where(a.new_empty((), dtype=torch.bool), a, b) for a, b in pairs]
    graphs = [side.build() for side in sides]
    if node.session.differentiates and torch.is_grad_enabled() and any(each.requires_grad for each in results):
        if any(_is_random(record.target) for side in sides for record in side.tape):
            _refuse(
                f"the backward of {node.op.name()} would draw its random numbers again.", operands, "Draw them outside."
            )
        results = list(_BranchGradients.apply(node, selector, graphs, results, *node.operands))
    return node.finish((selector, *(graphs if node.op.name() == "cond" else [graphs]), node.operands), results, first)


def _is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def _are_alike(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


class _BranchGradients(torch.autograd.Function):
    """The backward of a branch is a branch too, whose sides run their forward again."""

    @staticmethod
    def forward(
        ctx: Any, node: _Node, selector: Any, graphs: list[GraphModule], results: list[Tensor], *operands: Tensor
    ) -> Any:
        ctx.call = node.session, node.op, selector, graphs, operands
        ctx.save_for_backward(*operands)
        return tuple(each.detach() for each in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        session, op, selector, graphs, operands = ctx.call
        ctx.saved_tensors  # noqa: B018  raises if an operand has been changed in place since
        wanted = ctx.needs_input_grad[4:]
        sides = [functools.partial(_gradients_of, graph, operands, wanted) for graph in graphs]
        args = selector, *(sides if op.name() == "cond" else [sides]), gradients
        found = iter(record_higher_order(session, op, args, {}))
        return None, None, None, None, *(next(found) if is_wanted else None for is_wanted in wanted)


def _gradients_of(graph: GraphModule, operands: Sequence[Tensor], wanted: Sequence[bool], *gradients: Tensor) -> Any:
    with torch.enable_grad():
        inputs = [each.detach().requires_grad_(is_wanted) for each, is_wanted in zip(operands, wanted, strict=True)]
        pairs = [pair for pair in zip(graph(*inputs), gradients, strict=True) if pair[0].requires_grad]
    leaves = [each for each in inputs if each.requires_grad]
    outputs, tangents = [output for output, _ in pairs], [tangent for _, tangent in pairs]
    found = torch.autograd.grad(outputs, leaves, tangents, allow_unused=True) if pairs else [None] * len(leaves)
    return tuple(
        leaf.new_zeros(leaf.shape) if each is None else each.clone(memory_format=torch.contiguous_format)
        for leaf, each in zip(leaves, found, strict=True)
    )


def _cond(node: _Node, predicate: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    return _branches(node, predicate, (if_true, if_false), operands)


def _while_loop(
    node: _Node, test: Function, body: Function, carried: Sequence[Any], extra: Sequence[Any], **_: Any
) -> Any:
    if not all(isinstance(each, Tensor) for each in carried):
        _refuse("a while_loop in a graph can carry only tensors.", carried, "Use torch.tensor for its counter.")
    tested, step = (node.run(function, [*map(_unknown, carried)], extra) for function in (test, body))
    require_same_carry("while_loop", carried, step.results)
    args = tested.build(returns_one=True), step.build(), tuple(carried), node.operands
    return node.finish(args, [*map(_unknown, step.results)], step)


def _scan(
    node: _Node, combine: Function, init: Sequence[Tensor], xs: Sequence[Tensor], extra: Sequence[Any], **_: Any
) -> Any:
    step = node.run(combine, [*map(_unknown, init), *map(_one_row, xs)], extra)
    carried, row = step.results[: len(init)], step.results[len(init) :]
    require_same_carry("scan", init, carried)
    results = [*map(_unknown, carried), *(_stacked(each, xs[0].shape[0]) for each in row)]
    return node.finish((step.build(), list(init), list(xs), node.operands), results, step)


def _map(node: _Node, function: Function, xs: Sequence[Tensor], extra: Sequence[Any], **_: Any) -> Any:
    step = node.run(function, [*map(_one_row, xs)], extra)
    results = [_stacked(each, xs[0].shape[0]) for each in step.results]
    return node.finish((step.build(), list(xs), list(node.operands)), results, step)


def _associative_scan(
    node: _Node, combine: Function, xs: Sequence[Tensor], additional_inputs: Sequence[Any] = ()
) -> Any:
    step = node.run(combine, [*map(_one_row, (*xs, *xs))], additional_inputs)
    results = [_stacked(each, xs[0].shape[0]) for each in step.results]
    return node.finish((step.build(), list(xs), node.operands), results, step)


def _flex_attention(
    node: _Node, query: Tensor, key: Tensor, value: Tensor, score_mod: Function, block_mask: Any, *settings: Any
) -> Any:
    scale, options, score_extra, mask_extra = settings

    def positions() -> Iterator[Tensor]:
        return (torch.empty((), dtype=torch.int32, device=query.device) for _ in range(4))

    masking = _Node(node.session, node.outer, node.op)
    with index_with_tensors():
        score = node.run(score_mod, [query.new_empty(()), *positions()], score_extra)
        mask = masking.run(block_mask[-1], [*positions()], mask_extra)
    results = flex_outputs(query, value)
    if torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value, *node.operands)):
        results = tuple(each.requires_grad_().clone() for each in results)
    modifications = score.build(returns_one=True), (*block_mask[:-1], mask.build(returns_one=True))
    node.record((query, key, value, *modifications, scale, options, node.operands, masking.operands), results)
    return results


def _out_dtype(node: _Node, *args: Any) -> Any:
    result = map_tensors(_unknown, run_directly(node.op, args, {}))
    node.record(args, result)
    return result


_RECORDERS: dict[str, Function] = {
    "cond": _cond,
    "switch": _branches,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
    "associative_scan": _associative_scan,
    "flex_attention": _flex_attention,
    "out_dtype": _out_dtype,
}
