"""Higher-order operators in a mode and in graphs. The same arithmetic in plain Python is the oracle."""

import copy
import pickle

import pytest
import torch
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.out_dtype import out_dtype
from torch._higher_order_ops.scan import scan
from torch._higher_order_ops.while_loop import while_loop
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_fake
from torch_fake import FakeTensorMode, UnsupportedOperatorException, trace
from torch_fake.testing import EagerAndRecordGraphs


def branching(x, w):
    return torch.cond(x.sum() > 0, lambda x: x.sin() * w, lambda x: (-x).abs().sqrt(), (x,)) * 2


def scanning(x, w):
    carry, rows = scan(lambda c, row: ({"h": c["h"] * w + row}, c["h"].sin()), {"h": torch.ones_like(w)}, x)
    return rows + carry["h"]


def plain_scan(x, w):
    carry, rows = torch.ones_like(w), []
    for row in x:
        carry, rows = carry * w + row, [*rows, carry.sin()]
    return torch.stack(rows) + carry


def looping(x, w):
    return while_loop(lambda y: y.sum() < 100, lambda y: (y * 2 + w.abs(),), (x.abs(),))[0]


def plain_loop(x, w):
    y = x.abs()
    while y.sum() < 100:
        y = y * 2 + w.abs()
    return y


def accumulating(x, w):
    return associative_scan(lambda a, b: a + b, x * w, 0, combine_mode="pointwise" if x.is_cuda else "generic")


def nesting(x, w):
    return map_rows(lambda row: torch.cond(row.sum() > 0, lambda r: r * w, lambda r: r - w, (row,)), x)


PROGRAMS = {
    "cond": (branching, lambda x, w: (x.sin() * w if x.sum() > 0 else x.abs().sqrt()) * 2),
    "scan": (scanning, plain_scan),
    "while_loop": (looping, plain_loop),
    "map_impl": (nesting, lambda x, w: torch.where(x.sum(1, keepdim=True) > 0, x * w, x - w)),
    "associative_scan": (accumulating, lambda x, w: (x * w).cumsum(0)),
    "checkpoint": (
        lambda x, w: checkpoint(lambda x: (x * w).sin(), x, use_reentrant=False),
        lambda x, w: (x * w).sin(),
    ),
}


def inputs(rows=4, sign=1, **options):
    generator = torch.Generator().manual_seed(rows)
    x, w = torch.rand(rows, 3, generator=generator) - 0.1, torch.rand(3, generator=generator)
    return (x * sign).requires_grad_(**options or {"requires_grad": False}), w.requires_grad_(bool(options))


def operators(graph):
    return {node.target.name() for node in graph.graph.nodes if isinstance(node.target, torch._ops.HigherOrderOperator)}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_runs_in_a_mode_with_gradients(name, device):
    with FakeTensorMode():
        x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in [(4, 3), (3,)])
        result = PROGRAMS[name][0](x, w)
        result.sum().backward()
    assert (result.shape, result.device, result.constant, w.grad.shape) == (x.shape, x.device, None, w.shape)


def test_a_scan_of_known_values_is_known(mode):
    carry, rows = scan(lambda c, x: (c + x, c * x), torch.tensor(1), torch.arange(4))
    assert (carry.item(), rows.tolist()) == (7, [0, 1, 4, 12])


def test_a_scan_must_keep_the_shape_that_it_carries(mode):
    with pytest.raises(RuntimeError, match="must keep its shapes"):
        scan(lambda c, x: (torch.cat([c, x]), x.clone()), torch.ones(2), torch.ones(3, 2))


@pytest.mark.parametrize("name", ["cond", "scan", "while_loop", "map_impl"])
def test_it_is_one_node_that_holds_for_other_data_and_lengths(name):
    program, plain = PROGRAMS[name]
    graph = trace(program, *inputs(), dynamic={"x": [0]})
    assert operators(graph) == {name}
    for given in inputs(6), inputs(5, sign=-1):
        assert_close(graph(*given), plain(*given))


def test_a_pointwise_associative_scan_is_one_node():
    with FakeTensorMode():
        x, w = torch.randn(4, 3, device="cuda"), torch.randn(3, device="cuda")
    graph = trace(accumulating, x, w)
    assert operators(graph) == {"associative_scan"}
    assert_close(graph(*inputs()), PROGRAMS["associative_scan"][1](*inputs()))


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "while_loop"])
def test_a_graph_with_backward_gives_eagers_gradients(name):
    program, plain = PROGRAMS[name]
    graph = trace(program, *inputs(requires_grad=True), backward=True)
    for sign in 1, -1:
        expected = plain(*(given := inputs(sign=sign, requires_grad=True)))
        gradients = torch.autograd.grad(expected.sum(), given, materialize_grads=True)
        assert_close(graph(*inputs(sign=sign)), (expected, dict(zip("xw", gradients, strict=True))))


def test_what_a_graph_cannot_hold_is_refused():
    with pytest.raises(UnsupportedOperatorException, match="while_loop cannot be traced with backward="):
        trace(looping, *inputs(requires_grad=True), backward=True)
    with pytest.raises(UnsupportedOperatorException, match="in place"):
        trace(lambda x, w: map_rows(lambda row: row * w.add_(1), x), *inputs())
    with pytest.raises(UnsupportedOperatorException, match="random numbers"):
        sides = [lambda x: torch.dropout(x, 0.5, True)] * 2
        trace(lambda x, w: torch.cond(x.sum() > 0, *sides, (x,)), *inputs(requires_grad=True), backward=True)


def test_out_dtype():
    def program(x):
        return out_dtype(torch.ops.aten.mm.default, torch.int32, x, x)

    x = torch.full((2, 2), 100, dtype=torch.int8)
    with FakeTensorMode() as mode:
        assert program(mode.from_tensor(x)).dtype == torch.int32
    graph = trace(program, x)
    assert operators(graph) == {"out_dtype"} and graph(x).tolist() == [[20000] * 2] * 2


def test_flex_attention_is_one_node():
    def program(query, bias):
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 8, 8, device="cpu")
        return flex_attention(query, query, query, lambda score, b, h, i, j: score + bias[j], mask)

    graph = trace(program, torch.ones(1, 2, 8, 16), torch.ones(8))
    query, bias = torch.randn(1, 2, 8, 16), torch.randn(8)
    mask = bias + torch.full((8, 8), -torch.inf).triu(1)
    assert operators(graph) == {"flex_attention"}
    assert_close(graph(query, bias), torch.nn.functional.scaled_dot_product_attention(query, query, query, mask))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph))])
def test_a_copy_of_a_graph_checks_its_guards(duplicate):
    graph = trace(lambda x: x * 2 if x.size(0) > 3 else x * 3, torch.ones(5), dynamic=True)
    twin = duplicate(duplicate(graph))
    assert twin(torch.ones(4)).tolist() == [2] * 4
    with pytest.raises(ValueError, match="traced with"):
        twin(torch.ones(2))


@pytest.mark.parametrize("name", ["cond", "scan", "while_loop", "map_impl"])
def test_it_is_a_node_of_one_compiled_graph(name):
    (program, plain), recorder = PROGRAMS[name], EagerAndRecordGraphs()
    compiled = torch_fake.compile(program, backend=recorder, fullgraph=True)
    for given in inputs(), inputs(sign=-1):
        assert_close(compiled(*given), plain(*given))
    assert [*map(operators, recorder.graphs)] == [{name}]


def test_what_a_compiled_branch_reads_is_guarded():
    settings = {"name": "sin"}

    def program(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() if settings["name"] == "sin" else x.exp(), torch.cos, (x,))

    compiled, x = torch_fake.compile(program, backend="eager", fullgraph=True), torch.ones(2)
    assert_close(compiled(x), x.sin())
    settings["name"] = "exp"
    assert_close(compiled(x), x.exp())


def test_a_side_effect_of_a_compiled_branch_is_not_replayed():
    log = []

    def program(x):
        return torch.cond(x.sum() > 0, torch.sin, lambda x: log.append(1) or x.cos(), (x,))

    with pytest.raises(torch_fake.compiler.UnsupportedFrameException):
        torch_fake.compile(program, backend="eager", fullgraph=True)(torch.ones(2))
    assert log == []
