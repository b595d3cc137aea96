"""From the tape to an FX graph. Arithmetic on sizes is not recorded: its nodes are made from the sizes' formulas."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.nn import Module, Parameter

from torch_fake._torch.compiler import add_call, apply_formula
from torch_fake._torch.symbolic import recorded_assertions
from torch_fake.compiler.graph.places import Place
from torch_fake.compiler.graph.recorder import SYMBOLS, Record, Recorder, Slot
from torch_fake.engine.arguments import map_instances
from torch_fake.engine.diagnostics.errors import UnsupportedFakeTensorException
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.symbolic.formulas import as_text, to_python

aten = torch.ops.aten


class GraphBuilder:
    def __init__(self, recorder: Recorder, place: Place) -> None:
        self.recorder, self.graph = recorder, Graph()
        self.attributes: dict[str, Any] = {}
        self._outermost = self._place = place
        self._metas: dict[Place, dict[str, Any]] = {}
        self._sizes: dict[Any, Node] = {}  # by formula
        self._readers: dict[Any, tuple[Any, tuple[Any, ...], Any]] = {}  # how to read a formula off a tensor
        self._assertions = list(recorded_assertions(recorder.mode.shape_env))

    def _annotate(self, node: Node, value: Any) -> Node:
        if self._place not in self._metas:
            self._metas[self._place] = self._place.as_meta()
        node.meta = {**self._metas[self._place], "val": value}
        return node

    def _call(self, target: Any, args: Any, kwargs: Any, value: Any) -> Node:
        name = getattr(target, "overloadpacket", target).__name__
        return self._annotate(add_call(self.graph, target, args, kwargs, name), value)

    def placeholder(self, name: str, value: Any) -> Node:
        node = self.graph.create_node("placeholder", name)
        node.target = node.name  # which FX has made a unique identifier
        self._annotate(node, value.value if isinstance(value, Slot) else value)
        if isinstance(value, Slot) and value.node is None:
            self._bind(value, node)
        return node

    def attribute(self, name: str, slot: Slot, held: Any) -> None:
        self.attributes[name] = held
        self._bind(slot, self._annotate(self.graph.create_node("get_attr", name), slot.value))

    def _bind(self, slot: Slot, node: Node) -> None:
        slot.node, value = node, slot.value
        if isinstance(value, SYMBOLS):
            self._sizes.setdefault(value.node.expr, node)
            if isinstance(value, torch.SymBool) and isinstance(value.node.expr, sympy.Eq):
                self._readers.setdefault(value.node.expr.lhs, (torch.sym_ite, (node, 1, 0), None))
        elif isinstance(value, FakeTensor) and value._meta.symbolic:
            for read, sizes in ((aten.sym_size.int, value._meta.shape), (aten.sym_stride.int, value._meta.stride)):
                for dim, size in enumerate(sizes):
                    if isinstance(size, torch.SymInt):
                        self._readers.setdefault(size.node.expr, (read, (node, dim), size))

    def finish(self, outputs: Any) -> GraphModule:
        """`outputs` has a slot for each tensor."""
        for index, (slot, held, place) in enumerate(self.recorder.constants):
            self._place = place
            self.attribute(f"_constant{index}", slot, held)
        for record in self.recorder.tape:
            if record.target is not aten.detach.default or record.result.is_used:  # autograd's, of what it saves
                self._add(record)
        self._place = self._outermost
        nodes = self._nodes(outputs)
        self._annotate(self.graph.output(nodes), map_arg(nodes, lambda node: node.meta["val"]))
        module = GraphModule(Module(), Graph())
        for name, held in self.attributes.items():
            attach(module, name, held)
        module.graph = self.graph
        return module

    def _add(self, record: Record) -> None:
        target, args, kwargs, result, self._place = record
        value = result.value if type(result) is Slot else map_instances(Slot, lambda slot: slot.value, result)
        self._unpack(result, self._call(target, self._nodes(args), self._nodes(kwargs) if kwargs else {}, value))
        if self._assertions:
            self._add_assertions()

    def _unpack(self, result: Any, node: Node) -> None:
        if type(result) is Slot:
            self._bind(result, node)
        elif isinstance(result, (list, tuple)):
            for index, item in enumerate(result):
                if item is not None and (type(item) is not Slot or item.is_used or _has_symbols(item.value)):
                    self._unpack(item, self._call(operator.getitem, (node, index), {}, node.meta["val"][index]))

    def _add_assertions(self) -> None:
        """What the trace assumed about data is checked as soon as its symbols exist."""
        available = {symbol for expr in (*self._sizes, *self._readers) for symbol in expr.free_symbols}
        for assertion in [each for each in self._assertions if each[0].free_symbols <= available]:
            self._assertions.remove(assertion)
            condition, where = assertion
            message = f"the graph was traced assuming {as_text(condition)} ({where})"
            self._call(aten._assert_scalar.default, (self._formula(condition), message), {}, None)

    def _nodes(self, value: Any) -> Any:
        kind = type(value)
        if kind is Slot:
            return value.node
        if kind is tuple or kind is list:
            return kind([self._nodes(item) for item in value])
        if kind is dict:
            return {name: self._nodes(item) for name, item in value.items()}
        if kind in SYMBOLS:
            return (
                value.node.pytype(to_python(expr))
                if not (expr := value.node.expr).free_symbols
                else self._formula(expr)
            )
        return value

    def _formula(self, expr: Any) -> Node:
        if expr not in self._sizes:
            if expr in self._readers and (expr.is_Symbol or not all(map(self._is_readable, expr.free_symbols))):
                self._sizes[expr] = self._read(*self._readers[expr])
            else:
                self._sizes[expr] = self._solved(expr) if expr.is_Symbol else self._computed(expr, expr.free_symbols)
        return self._sizes[expr]

    def _read(self, target: Any, args: tuple[Any, ...], value: Any) -> Node:
        """Directly after its tensor is made, whose shape a later operator may change in place."""
        source = last = args[0]
        while last.next.op == "placeholder":
            last = last.next
        with self.graph.inserting_after(last):
            node = self._call(target, args, {}, _run(target, args) if value is None else value)
        node.meta |= source.meta["place"].as_meta()
        return node

    def _is_readable(self, symbol: sympy.Symbol) -> bool:
        return symbol in self._sizes or symbol in self._readers

    def _computed(self, expr: Any, symbols: Iterable[sympy.Symbol]) -> Node:
        tracer = GraphAppendingTracer(self.graph)
        proxies = {symbol: Proxy(self._formula(symbol), tracer) for symbol in sorted(symbols, key=str)}
        last = next(iter(reversed(self.graph.nodes)))
        result = apply_formula(expr, proxies).node
        while last is not result and last.next.op != "root":
            last = last.next
            self._annotate(last, _run(last.target, last.args))
        return result

    def _solved(self, symbol: sympy.Symbol) -> Node:
        """For a symbol that only occurs in a size such as 2*n + 1."""
        for expr in self._readers:
            if (linear := as_linear(expr)) is not None and linear.symbol == symbol:
                node = self._formula(expr)
                for target, number in ((operator.sub, linear.offset), (operator.floordiv, linear.factor)):
                    node = self._call(target, (node, number), {}, _run(target, (node, number)))
                return node
        raise UnsupportedFakeTensorException(
            f"the graph needs the size {symbol}, which is no size of its inputs. Pass it in as an argument."
        )


class Linear(NamedTuple):
    symbol: sympy.Symbol
    factor: int
    offset: int


def as_linear(expr: Any) -> Linear | None:
    """The parts of a size such as 2*n + 1."""
    offset, term = expr.as_coeff_Add()
    factor, symbol = term.as_coeff_Mul()
    is_linear = symbol.is_Symbol and factor.is_Integer and offset.is_Integer
    return Linear(symbol, int(factor), int(offset)) if is_linear else None


def _run(target: Any, args: Any) -> Any:
    return target(*map_arg(args, lambda node: node.meta["val"]))


def _has_symbols(value: Any) -> bool:
    """Whether it may bring in a symbol that stands for data."""
    sizes = value._meta.shape if isinstance(value, FakeTensor) else (value,)
    return any(isinstance(size, SYMBOLS) and size.node.hint is None for size in sizes)


def attach(root: Module, path: str, value: Any, *, persistent: bool = False) -> None:
    """Put a value at a dotted path, making empty modules on the way."""
    *parents, name = path.split(".")
    for parent in parents:
        if parent not in root._modules:
            root._modules[parent] = Module()
        root = root._modules[parent]  # type: ignore[assignment]
    if isinstance(value, Parameter):
        root._parameters[name] = value
    elif isinstance(value, Tensor):
        root.register_buffer(name, value, persistent=persistent)
    else:
        setattr(root, name, value)


def count_operators(graph: Graph) -> int:
    return sum(node.op.startswith("call_") for node in graph.nodes)
