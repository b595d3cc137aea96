"""Calls that become one graph, and the guards that keep it right."""

import collections
import copy
import dataclasses
import functools
import gc
import itertools
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_fake
from torch_fake import compiler
from torch_fake.testing import CompileCounter, EagerAndRecordGraphs

SCALE = 2.0


def counted(target, **options):
    counter = CompileCounter()
    return torch_fake.compile(target, backend=counter, **{"fullgraph": True, **options}), counter


def last_reason():
    return compiler.metrics()[-1].recompile_reason


def test_a_decorated_function_and_method():
    @torch_fake.compile(backend=(counter := CompileCounter()))
    def wave(x):
        """Its docstring."""
        return x.sin().cos()

    class Scaled:
        factor = 3

        @torch_fake.compile(backend="eager", fullgraph=True)
        def apply(self, x):
            return wave(x) * self.factor

    x = torch.randn(3)
    assert_close([wave(x), wave(x + 1), Scaled().apply(x)], [x.sin().cos(), (x + 1).sin().cos(), x.sin().cos() * 3])
    assert (counter.frame_count, counter.op_count, wave.__doc__) == (1, 2, "Its docstring.")


def test_parameters_buffers_and_captured_tensors_are_inputs():
    model, shift, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.ones(4), torch.randn(5, 4)
    twin = copy.deepcopy(model)
    compiled, counter = counted(lambda x: model(x) + shift)
    for step in range(3):
        shift, results = torch.randn(4), []
        for run, module in ((compiled, model), (lambda x: twin(x) + shift, twin)):  # noqa: B023
            torch.manual_seed(step)
            (output := run(x)).square().sum().backward()
            results.append((output, module.state_dict(), module[0].weight.grad))
            module[0].bias = nn.Parameter(torch.full((4,), float(step)))
        assert_close(*results)
    assert counter.frame_count == 1


def test_a_compiled_module_acts_like_the_module():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), torch.randn(2, 4)
    compiled = torch_fake.compile(model, backend="eager", fullgraph=True)
    compiled.eval().note = "kept"
    assert not model.training and model.note == "kept" and compiled.get_submodule("_orig_mod.0") is model[0]
    assert list(compiled.parameters()) == list(model.parameters())
    for each in (compiled, copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert_close(each(x), model(x))
    outer, counter = counted(nn.Sequential(compiled, nn.ReLU()))
    assert_close(outer(x), model(x).relu())
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        (torch.ones(2, 3, dtype=torch.float64), "x.dtype is torch.float32"),
        (torch.ones(2, 3, requires_grad=True), "x.requires_grad is False"),
        (torch.ones(3, 2).t(), "x.stride() == (3, 1)"),
        (torch.ones(2, 3, 1), "x.shape == (2, 3)"),
        (torch.ones(2, 3, device="meta"), "x.device is cpu"),
        (nn.Parameter(torch.ones(2, 3), requires_grad=False), "type(x) is Tensor"),
    ],
)
def test_tensor_metadata_is_guarded(changed, reason):
    compiled, counter = counted(lambda x: x.flatten() * 2)
    compiled(torch.ones(2, 3))
    compiled(torch.ones(3, 3)[1:])
    assert counter.frame_count == 1
    assert_close(compiled(changed), changed.flatten() * 2)
    assert counter.frame_count == 2 and reason in last_reason()


def test_aliasing_is_guarded():
    def program(a, b):
        a.add_(1)
        return b * (2 if a is b else 3)

    compiled, counter = counted(program)
    for make in (lambda x: (x[:2], x[2:].clone()), lambda x: (y := x[:2], y), lambda x: (x[:2], x[1:3])):
        ours, theirs = torch.arange(4.0), torch.arange(4.0)
        assert_close((compiled(*make(ours)), ours), (program(*make(theirs)), theirs))
    assert counter.frame_count == 3


def test_an_offset_is_guarded_where_it_matters():
    compiled, _ = counted(lambda x: x.as_strided((2,), (1,), x.storage_offset() + 1) + 0)
    base = torch.arange(6.0)
    assert [compiled(base[start : start + 3]).tolist() for start in (0, 2)] == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("context", "reason"),
    [
        (torch.no_grad, "grad mode"),
        (torch.inference_mode, "grad mode"),
        (lambda: torch.autocast("cpu"), "cpu autocast"),
        (lambda: torch.device("meta"), "default device"),
    ],
)
def test_global_switches_are_guarded(context, reason):
    def program(x):
        with torch.autocast("cpu", enabled=False):
            exact = layer(x)
        return layer(x), exact, torch.zeros(2)

    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    compiled, counter = counted(program)
    compiled(x)
    with context():
        ours, theirs = compiled(x), program(x)
    assert_close(ours, theirs)
    assert ours[0].requires_grad == theirs[0].requires_grad and counter.frame_count == 2 and reason in last_reason()


def test_the_default_dtype_and_globals_are_guarded(monkeypatch):
    compiled, _ = counted(lambda: torch.ones(1) * SCALE)
    compiled()
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert compiled() == 5 and last_reason() == "guard failed: SCALE == 2.0"
    torch.set_default_dtype(torch.float64)
    try:
        assert compiled().dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_modules_hooks_and_patched_functions_are_guarded(monkeypatch):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.randn(3, 2)
    compiled, counter = counted(model)
    changes = [
        lambda: None,
        lambda: model.append(nn.Tanh()),
        lambda: model[0].register_forward_hook(lambda module, inputs, output: output * 2),
        lambda: setattr(model[0], "bias", None),
        lambda: setattr(model[2], "forward", torch.sigmoid),
        lambda: monkeypatch.setattr(nn.functional, "relu", lambda x, inplace: x - 1),
        lambda: nn.utils.parametrizations.weight_norm(model[0]),
    ]
    for change in changes:
        change()
        assert_close(compiled(x), model(x))
    assert counter.frame_count == len(changes)


def test_static_first_and_then_dynamic_where_sizes_changed():
    def program(x):
        return x.reshape(x.shape[0] * 2, -1).sum(0) * (x.shape[0] if x.shape[0] < 10 else -1), x.shape

    backend = EagerAndRecordGraphs()
    compiled = torch_fake.compile(program, backend=backend, fullgraph=True)
    for rows in (3, 4, 9, 2, 12, 50, 1):
        assert_close(compiled(x := torch.randn(rows, 4)), program(x))
    shapes = [str(tuple(next(iter(graph.graph.nodes)).meta["val"].shape)) for graph in backend.graphs]
    assert shapes == ["(3, 4)", "(s0, 4)", "(s0, 4)", "(1, 4)"]
    assert "x.size(0) < 10 (" in compiler.metrics()[2].recompile_reason


@pytest.mark.parametrize(("dynamic", "count"), [(True, 1), (None, 2), (False, 3)])
def test_the_dynamic_option(dynamic, count):
    compiled, counter = counted(lambda x, pair: x @ pair["weight"], dynamic=dynamic)
    for size in (2, 3, 4):
        x, weight = torch.randn(size, size + 1), torch.randn(size + 1, 2)
        assert_close(compiled(x, {"weight": weight}), x @ weight)
    assert counter.frame_count == count


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x * (2 if isinstance(x.shape[0], int) else 3),
        lambda x: x * (2 if type(x.size(0)) is int else 3),
        lambda x: x * (2 if (x.shape[0] > 2) is True else 3),
        lambda x: (x + 1, f"{x.shape[0]} rows", str(x.shape)),
        lambda x: x * {3: 1, 4: 2, 5: 3}[x.shape[0]],
        lambda x: x * x.shape[0].bit_length(),
        lambda x: x * int(x.shape[0] / 2),
        lambda x: sum(x[row] * row for row in range(len(x))),
        lambda x: (x * max(x.shape[0], 4), x.shape[0] / 2, x.shape[0] > 3, -x.shape[0] // 2, x.shape[0] % -2),
    ],
)
def test_a_symbolic_size_acts_as_a_number(program):
    compiled, _ = counted(program, dynamic=True)
    for size in (3, 4, 5):
        x = torch.arange(float(size))
        assert repr(compiled(x)) == repr(program(x))


def test_a_size_is_read_before_its_tensor_is_reshaped_in_place():
    compiled, _ = counted(lambda x: x.t_().new_ones(x.shape[0]), dynamic=True)
    assert compiled(torch.ones(2, 3)).shape == (3,)


def test_a_function_that_torch_calls_for_the_program_is_guarded(monkeypatch):
    attention, x = nn.MultiheadAttention(4, 1), torch.randn(3, 4)
    compiled, _ = counted(program := lambda x: attention(x, x, x, need_weights=False)[0], fullgraph=False)
    compiled(x)
    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", lambda query, *rest: query * SCALE)
    for scale in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert_close(compiled(x), program(x))


def test_a_size_that_depends_on_data():
    compiled, counter = counted(lambda x: x[x > 0].sin().sum())
    for x in (torch.tensor([1.0, -1, 2]), -torch.ones(3), torch.tensor([1.0, -1, -1])):
        assert_close(compiled(x), x[x > 0].sin().sum())
    assert counter.frame_count == 1


@dataclasses.dataclass
class Output:
    value: torch.Tensor
    extras: list


def test_results_are_made_again_with_their_identities():
    def program(x, options):
        y = x + 1
        return Output(y, [y, x, x.contiguous(), options]), x.max(0), collections.OrderedDict(size=x.shape, kind=x.dtype)

    compiled, counter = counted(program)
    for _ in range(2):
        x, options = torch.randn(3), {"a": [1]}
        output, largest, facts = compiled(x, options)
        assert all(a is b for a, b in zip(output.extras, [output.value, x, x, options], strict=True))
        assert largest.values == x.max() and facts == {"size": (3,), "kind": torch.float32}
        assert_close(output.value, x + 1)
    assert counter.frame_count == 1


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] * ctx.factor * SCALE, None


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


clipped, constant_exp = Clipped.apply, torch.no_grad()(torch.exp)


def under_another_name(x):
    return clipped(x * x, 3)


@torch.library.custom_op("compile_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(lambda ctx, gradient: gradient * 7)


def without_gradients(x):
    y = x * 2
    with torch.no_grad():
        scale = y.abs()
        y.mul_(3)
    return y * scale + x.detach() * x.data


@pytest.mark.parametrize(
    "program",
    [
        lambda x: Clipped.apply(x * x, 3),
        lambda x: Dirty.apply(y := x * x) + y,
        under_another_name,
        lambda x: cube(x * x),
        lambda x: constant_exp(x) * x * x,
        lambda x: (x * x).add_(1).view(-1)[1:].mul_(2),
        without_gradients,
    ],
)
def test_gradients_of_first_and_second_order(program):
    def derivatives(function):
        (first,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.sum(), x)

    x = torch.randn(4, requires_grad=True)
    compiled, _ = counted(program, fullgraph=program not in (without_gradients, under_another_name))
    assert_close(derivatives(compiled), derivatives(program))


def test_a_buffer_that_is_updated_in_place():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    compiled, counter = counted(Counting())
    assert [compiled(torch.ones(())).item() for _ in range(3)] == [1, 2, 3] and counter.frame_count == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0),
        lambda: nn.LSTM(8, 4),
        lambda: nn.Sequential(nn.Conv1d(3, 2, 3), nn.GroupNorm(1, 2), nn.MaxPool1d(2), nn.Flatten()),
    ],
)
def test_standard_modules(make):
    model = make()
    compiled, _ = counted(model)
    for size in (2, 3, 4):
        assert_close(compiled(x := torch.randn(size, 3, 8)), model(x))


def test_a_memoised_tensor_is_real_and_an_input():
    @functools.cache
    def mask(size):
        return torch.ones(size, device=torch.get_default_device())

    compiled, counter = counted(lambda x: x * mask(x.shape[0]))
    compiled(torch.ones(2))
    mask(2).add_(1)
    assert compiled(torch.ones(2)).tolist() == [2, 2] and counter.frame_count == 1
    assert compiled(torch.ones(3)).tolist() == [1, 1, 1]


def test_no_tensor_or_module_is_kept_alive():
    model, x = nn.Linear(2, 2), torch.ones(2)
    compiled, _ = counted(lambda model, x: model(x))
    gc.disable()
    try:
        compiled(model, x)
        watched = [weakref.ref(each) for each in (model, model.weight, x)]
        del model, x
        assert [each() for each in watched] == [None] * 3
    finally:
        gc.enable()


def test_inside_a_mode_on_fake_cuda():
    backend = EagerAndRecordGraphs()
    with torch_fake.FakeTensorMode():
        model = nn.Linear(4, 4).cuda()
        compiled = torch_fake.compile(
            lambda x: model(x) + torch.ones(4, device=x.device), backend=backend, fullgraph=True
        )
        for _ in range(2):
            compiled(torch.ones(2, 4, device="cuda")).sum().backward()
        assert model.weight.grad.is_cuda
    (graph,) = backend.graphs
    assert "cuda" in graph.code and "meta" not in graph.code


def test_the_virtual_gpu_is_not_seen_from_outside_a_mode():
    compiled, _ = counted(lambda x: x + torch.cuda.is_available())
    assert compiled(torch.zeros(())) == torch.cuda.is_available()


@pytest.mark.parametrize("name", ["gpt_neox", "bert"])
def test_zoo_models_are_one_graph(zoo, name):
    model, inputs = zoo[name]()
    compiled, counter = counted(model.eval())
    for rows in ([0, 1], [1, 0, 1], [0, 0, 1, 1]):
        batch = {key: value[rows] for key, value in inputs.items()}
        ours, theirs = compiled(**batch), model(**batch)
        assert type(ours) is type(theirs)
        gradients = [torch.autograd.grad(each.loss, list(model.parameters())) for each in (ours, theirs)]
        assert_close((ours.logits, gradients[0]), (theirs.logits, gradients[1]))
    assert counter.frame_count == 2


@pytest.mark.parametrize(
    "size",
    [
        lambda a, b: 3 * (a // 2) - 2 * (b % 3),
        lambda a, b: 20 - (a // 2) * (b // 3),
        lambda a, b: a * b // (a + 1) % (b + 1),
        lambda a, b: 9 - (a - b) // 2 + (a % 3) ** 2,
    ],
)
def test_a_guard_on_a_formula_holds_exactly_where_python_agrees(size):
    def program(x):
        return x + 1 if size(*x.shape) % 3 == 1 or size(*x.shape) > 8 else x - 1

    compiled, _ = counted(program, dynamic=True)
    for shape in itertools.product(range(2, 12), repeat=2):
        assert_close(compiled(torch.zeros(shape)), program(torch.zeros(shape)))


def test_the_frame_is_still_followed_after_cpp_calls_python_with_an_error_pending():
    """It does so to word an error about indices with symbolic sizes, and Python then stops tracing."""
    layer = torch.nn.Linear(4, 2)

    def program(x):
        return layer(x[torch.arange(x.shape[0])[:, None, None], torch.arange(4)[None, None]])

    compiled, counter = counted(program)
    for rows in (2, 3, 5):
        x = torch.randn(rows, 4)
        assert_close(compiled(x), program(x))
    assert counter.frame_count == 2
