"""`propagate`: the metadata of every node of any FX graph."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter, Node
from torch.nn import Module

from torch_fake._torch import pytree
from torch_fake._torch.classes import HigherOrderOperator
from torch_fake._torch.compiler import flat_inputs
from torch_fake.compiler.graph.recorder import SYMBOLS, Slot
from torch_fake.compiler.graph.session import Session, tracing_mode
from torch_fake.compiler.graph.switches import preserved_switches
from torch_fake.engine.arguments import map_tensors
from torch_fake.engine.diagnostics.errors import describe
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.patching.activation import this_thread
from torch_fake.rules.higher_order import run_directly


def propagate(graph: GraphModule | ExportedProgram, /, *inputs: Any, **named_inputs: Any) -> Any:
    """Run a graph on fakes, set `meta["val"]` on each node, and return the fake result.

    The inputs may be real or fake, and symbolic. An `ExportedProgram` takes those of the module that was exported.
    An error keeps its class, and names the node in its message and as its `node`.
    """
    if not isinstance(graph, (GraphModule, ExportedProgram)):
        raise TypeError(f"propagate takes an FX GraphModule or an ExportedProgram, not {type(graph).__name__}")
    if isinstance(graph, GraphModule):
        module, inputs = graph, (*inputs, *_in_order(graph, len(inputs), named_inputs))
    else:
        module, inputs = graph.graph_module, flat_inputs(graph, inputs, named_inputs)
    session = _Propagation(_mode_for(pytree.tree_leaves(inputs)))
    with preserved_switches():
        fakes = pytree.tree_map_only(Tensor, session.fake_for, inputs)
        with session.recording(with_tape=False):
            return _Annotator(module, session).run(*fakes)


def _in_order(graph: GraphModule, start: int, named: dict[str, Any]) -> list[Any]:
    if not named:
        return []
    bound = inspect.signature(graph.forward).bind(*[None] * start, **named)
    bound.apply_defaults()
    return list(bound.args[start:])


def _mode_for(leaves: list[Any]) -> Any:
    """Fake inputs bring their mode, so that the results can be used with them."""
    for leaf in leaves:
        if isinstance(leaf, FakeTensor):
            return leaf.fake_mode
    environments = (leaf.node.shape_env for leaf in leaves if isinstance(leaf, SYMBOLS))
    return tracing_mode(this_thread.engine, next(environments, None))


class _Propagation(Session):
    def path_of(self, module: Module) -> str:
        return ""

    def call_higher_order(self, op: Any, args: Any, kwargs: Any) -> Any:
        return run_directly(op, self.swap(args), kwargs)

    def capture(self, tensor: Tensor) -> FakeTensor:
        return self.add_input("an input", tensor)


class _Annotator(Interpreter):
    def __init__(self, graph: GraphModule, session: Session) -> None:
        super().__init__(graph)
        self.session, self.extra_traceback = session, False

    def run_node(self, node: Node) -> Any:
        try:
            result = super().run_node(node)
            result = self.session.swap(result) if node.op == "get_attr" else result
        except Exception as error:
            self._name_node(error, node)
            raise
        node.meta["val"] = map_tensors(self._snapshot, result) if not isinstance(result, torch.Size) else result
        return result

    def _snapshot(self, tensor: Tensor) -> Tensor:
        """A later node may change the tensor's shape in place."""
        fake = self.session.fake_for(tensor)
        if type(fake) is not FakeTensor or fake.layout != torch.strided:
            return fake
        snapshot = Slot(fake).value
        return snapshot.requires_grad_() if fake.requires_grad and not fake.is_inference() else snapshot

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, HigherOrderOperator):
            return self._call_with_subgraphs(target, args, kwargs)
        return super().call_function(target, args, kwargs)

    def _call_with_subgraphs(self, target: Any, args: Any, kwargs: Any) -> Any:
        """The subgraphs of `torch.cond` and of regions without gradients or with autocast get metadata too."""
        args = [_Annotator(each, self.session).run if isinstance(each, GraphModule) else each for each in args]
        return target(*args, **kwargs)

    def _name_node(self, error: Exception, node: Node) -> None:
        inputs = ", ".join(
            f"{each.name}: {describe(self.env[each])}" for each in node.all_input_nodes if each in self.env
        )
        lines = [f"Node {node.name} failed: {node.format_node()}", inputs, (node.stack_trace or "").strip()]
        note = "\n  ".join(filter(None, lines))
        error.args = (f"{error.args[0]}\n{note}" if error.args else note, *error.args[1:])
        vars(error).setdefault("node", node)
