"""A graph's forward and backward halves, for backends that compile both."""

from __future__ import annotations

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from torch_fake.compiler.graph.tracing import trace


def forward_and_backward(module: GraphModule) -> tuple[GraphModule, GraphModule | None]:
    """Split a graph that `compile` gave to a backend. One that needs no gradient has no backward half.

    The forward graph returns the outputs, and then the values that it saves. The backward graph takes those, and then
    a gradient for each output that requires one. It returns a gradient, or None, for each input.
    """
    inputs = module.graph.find_nodes(op="placeholder")
    if not module.meta["needs_gradients"]:
        return module, None
    joint = trace(module, *(node.meta["val"] for node in inputs), backward="tangents")
    nodes = list(joint.graph.nodes)
    tangents = joint.graph.find_nodes(op="placeholder")[len(inputs) :]
    outputs, gradients = joint.graph.process_outputs(list(nodes[-1].args[0]))
    late = [node for node in nodes[:-1] if node.meta.get("is_backward")]
    early = [node for node in nodes[:-1] if node not in tangents and not node.meta.get("is_backward")]
    saved = [node for node in early if any(user.meta.get("is_backward") for user in node.users)]
    primals = early[: len(inputs)]
    forward = _subgraph(joint, primals, early[len(inputs) :], (*outputs, *saved))
    return forward, _subgraph(joint, [*saved, *tangents], late, tuple(gradients.get(node.target) for node in inputs))


def _subgraph(
    owner: GraphModule, inputs: list[Node], body: list[Node], outputs: tuple[Node | None, ...]
) -> GraphModule:
    graph, copies = Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = dict(node.meta)
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(map_arg(outputs, copies.__getitem__))
    return GraphModule(owner, graph)
