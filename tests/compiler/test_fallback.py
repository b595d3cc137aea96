"""Frames that one graph cannot hold have their side effects exactly once."""

import contextlib
import io
import random
import sys
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import torch_fake
from torch_fake import compiler
from torch_fake.testing import CompileCounter, same

GAIN = 1


def branches(x, state):
    return x + 1 if x.sum() > 0 else x - 1


def prints(x, state):
    state.total.add_(1)
    print("x is", x * 2)
    return x


def counts(x, state):
    state.count += 1
    return x * state.count


def generates(x, state):
    yield x + 1
    state.count += 1
    yield x + 2


def catches(x, state):
    try:
        return x * float(x.sum())
    except Exception:
        return x


def recovers(x, state):
    try:
        return torch.linalg.cholesky(x.diag())
    except torch.linalg.LinAlgError:
        return x


def looks_up(x, state):
    try:
        return state.weight[(x * 3).long()]
    except Exception:
        return x


def divides(x, state):
    with contextlib.suppress(RuntimeError):
        return 1 // x.long()


@contextlib.contextmanager
def forgiving():
    try:  # noqa: SIM105
        yield
    except torch.linalg.LinAlgError:
        pass


def factorises(x, state):
    with forgiving():
        return torch.linalg.cholesky(x.diag())


class Forgiving:
    def __enter__(self):
        pass

    def __exit__(self, kind, *rest):
        return kind is IndexError


def selects(x, state):
    with Forgiving():
        return x[(x * 3).long()]


def cleans_up(x, state):
    try:
        return x * x.sum().item()
    finally:
        state.count += 1


def seeds(x, state):
    torch.manual_seed(state.count)
    return x + torch.rand(3)


def switches(x, state):
    torch.set_grad_enabled(False)
    return x * state.weight


def differentiates(x, state):
    (x * state.weight).sum().backward()
    return x


def hooks(x, state):
    y = x * state.weight
    y.register_hook(lambda gradient: gradient * 2)
    return y.requires_grad


def rebinds_data(x, state):
    state.weight.data = x * 2
    return x


PROGRAMS = [
    branches, prints, generates, catches, recovers, cleans_up, seeds, switches, differentiates, hooks,
    rebinds_data, looks_up, divides, factorises, selects,
    lambda x, state: x * random.random(),
    lambda x, state: F.triplet_margin_with_distance_loss(x, x, x, distance_function=lambda a, b: counts(a, state)),
    lambda x, state: x * state.total.tolist(),
    lambda x, state: x * int(state.total.add_(1)),
    lambda x, state: torch.tensor([state.total.add_(1), x[0]]),
    lambda x, state: x * x.numpy().sum(),
    lambda x, state: x + torch.rand(3, generator=state.generator),
    lambda x, state: x * next(state.numbers),
    lambda x, state: x * (2 if type(x + 1) is torch.Tensor else 3),
    lambda x, state: torch.tensor_split(x, (x[:1] > 0).long()),
    lambda x, state: x * torch.equal(x, x.abs()),
    lambda x, state: (x * state.weight).grad_fn.name(),
    lambda x, state: x.to_sparse().to_dense() * x.data_ptr() * 0,
    lambda x, state: torch.utils.checkpoint.checkpoint(counts, x, state, use_reentrant=False),
    lambda x, state: torch.func.vmap(torch.sin)(x),
]  # fmt: skip


def history(function):
    """All that three calls return, print and change."""
    state = types.SimpleNamespace(count=0, log=[], total=torch.zeros(()), weight=torch.ones(3, requires_grad=True))
    state.numbers, state.generator = iter(range(9)), torch.Generator().manual_seed(0)
    random.seed(0), torch.manual_seed(0)
    results = []
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for x in (torch.ones(3), -torch.ones(3), torch.arange(3.0)):
            with torch.enable_grad():
                result = function(x, state)
                results += [
                    list(result) if isinstance(result, types.GeneratorType) else result,
                    torch.is_grad_enabled(),
                ]
    del state.numbers, state.generator
    return repr((results, state, state.weight.grad, printed.getvalue(), random.random(), torch.rand(1)))


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_effects_happen_exactly_once(program):
    assert history(torch_fake.compile(program, backend="eager")) == history(program)
    assert sum(attempt.outcome == "eager" for attempt in compiler.metrics()) <= 2
    with pytest.raises(compiler.UnsupportedFrameException, match=r"test_fallback\.py:\d+   \S"):
        history(torch_fake.compile(program, backend="eager", fullgraph=True))


def test_fullgraph_quotes_the_line_and_runs_nothing(capsys):
    state = types.SimpleNamespace(total=torch.zeros(()))
    with pytest.raises(
        compiler.UnsupportedFrameException, match=r'print has side effects.*\n.*print\("x is", x \* 2\)'
    ):
        torch_fake.compile(prints, backend="eager", fullgraph=True)(torch.ones(1), state)
    assert state.total == 0 and not capsys.readouterr().out


def test_submodules_of_an_eager_frame_are_compiled():
    class Logging(nn.Module):
        def __init__(self, *layers):
            super().__init__()
            self.layers, self.calls = nn.ModuleList(layers), 0

        def forward(self, x):
            self.calls += 1
            for layer in self.layers:
                x = layer(x)
            return nn.Tanh()(x)

    inner = Logging(nn.Linear(4, 4))
    model, counter, x = Logging(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), inner), CompileCounter(), torch.randn(2, 4)
    compiled = torch_fake.compile(model, backend=lambda graph, inputs: counter(graph, inputs) and graph)
    results = [compiled(x) for _ in range(12)]
    assert (model.calls, inner.calls, counter.frame_count) == (12, 12, 3)
    assert_close(results[-1], model(x))
    assert counter.frame_count == 3 and nn.Module._compiled_call_impl is None


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_that_skips_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 4), torch.tensor([[False, False, True], [False, False, False]])
    with torch.no_grad():
        compiled = torch_fake.compile(model, backend="eager")
        assert_close(compiled(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))


def test_only_the_path_with_the_effect_breaks(capsys):
    def program(x, verbose):
        if verbose:
            print("hello")
        return x + 1

    compiled = torch_fake.compile(program, backend=(counter := CompileCounter()))
    for size, verbose in ((2, True), (3, True), (3, False), (3, True)):
        compiled(torch.ones(size), verbose)
    assert [attempt.outcome for attempt in compiler.metrics() if attempt.name == program.__qualname__] == [
        "eager",
        "eager",
        "compiled",
    ]
    assert counter.frame_count == 3 and capsys.readouterr().out == "hello\n" * 3


def test_a_handler_that_no_operator_can_reach_leaves_the_graph_whole():
    def program(x):
        try:
            scale = {}["scale"]
        except Exception:
            scale = 2
        try:
            return layer(x * scale)
        except KeyError:
            return x

    layer, x = nn.Linear(2, 2), torch.randn(2)
    layer.register_forward_hook(lambda module, inputs, output: F.normalize(output, dim=0))
    assert_close(torch_fake.compile(program, backend="eager", fullgraph=True)(x), program(x))


def test_frames_without_tensors_are_skipped():
    compiled = torch_fake.compile(lambda value: value + 1, backend=(counter := CompileCounter()), fullgraph=True)
    assert [compiled(number) for number in range(30)] == list(range(1, 31)) and counter.frame_count == 0
    assert compiled(torch.zeros(())) == 1 and counter.frame_count == 1


def test_the_programs_own_errors_are_its_own():
    def program(x, y):
        if x.dim() > 1:
            raise KeyError("too many dimensions")
        return x + y

    compiled = torch_fake.compile(program, backend=(counter := CompileCounter()))
    with pytest.raises(KeyError, match="too many"):
        compiled(torch.ones(2, 2), torch.ones(2))
    for size in (3, 4):
        with pytest.raises(RuntimeError, match="must match the size") as caught:
            compiled(torch.ones(2), torch.ones(size))
        assert not isinstance(caught.value, torch_fake.FakeTensorError)
    assert compiled(torch.ones(5), torch.ones(5)).sum() == 10 and counter.frame_count == 1


def test_other_modes_and_transforms_see_the_program_itself():
    compiled, x = torch_fake.compile(lambda x: x @ x, backend=(counter := CompileCounter())), torch.randn(2, 2)
    with FlopCounterMode(display=False) as flops:
        compiled(x)
    assert_close(torch.func.vmap(compiled)(x[None]), (x @ x)[None])
    assert_close(torch.fx.symbolic_trace(lambda x: compiled(x))(x), x @ x)
    assert flops.get_total_flops() == 16 and counter.frame_count == 0


def test_tracing_leaves_switches_randomness_and_the_trace_function_alone():
    def program(x):
        with torch.no_grad(), torch.autocast("cpu"), torch.device("cpu"):
            return x + torch.rand(2) * x.sum().item()

    def backend(graph, inputs):
        torch.set_grad_enabled(False), torch.rand(1), random.random()
        raise ValueError("no")

    before = torch.get_rng_state().tolist(), random.getstate(), sys.gettrace()
    for target, error in ((program, compiler.UnsupportedFrameException), (torch.sin, compiler.BackendCompilerFailed)):
        with pytest.raises(error):
            torch_fake.compile(target, backend=backend, fullgraph=True)(torch.ones(2))
    assert before == (torch.get_rng_state().tolist(), random.getstate(), sys.gettrace())
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu") and not torch._C._len_torch_function_stack()


def test_several_threads():
    model, log, counter, failures = nn.Linear(4, 4), [], CompileCounter(), []
    whole = torch_fake.compile(model, backend=counter, dynamic=True)
    broken = torch_fake.compile(lambda x: log.append(1) or model(x), backend="eager")
    barrier = threading.Barrier(4)

    def work(rows):
        barrier.wait()
        for _ in range(5):
            x = torch.randn(rows, 4)
            if not all(type(y) is torch.Tensor and torch.equal(y, model(x)) for y in (whole(x), broken(x))):
                failures.append(rows)

    threads = [threading.Thread(target=work, args=(rows,)) for rows in (2, 3, 4, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (failures, len(log), counter.frame_count) == ([], 20, 1)


class Stateful(nn.Module):
    bias = 0

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(2, 2)])
        self.options, self.calls, self.records = {"power": 1}, 0, False
        self.register_buffer("shift", torch.zeros(2))

    def forward(self, x):
        self.calls = self.calls + 1 if self.records else self.calls
        for layer in self.layers:
            x = layer(x)
        return (x + self.shift + self.bias) ** self.options.get("power", 2) * (1 if self.training else -1)


def make_world():
    torch.manual_seed(0)
    model, offset, terms = Stateful(), 0, [1]

    def program(x, y, scale=1, *, flip=False):
        result = model(x) * scale * GAIN + offset + sum(terms) + (y if x is not y else 1)
        return result.flip(0) if flip or x.shape[0] > 3 else result

    def set_offset(value):
        nonlocal offset
        offset = value

    changes = {
        "global": lambda value: globals().update(GAIN=value),
        "closure": set_offset,
        "append": terms.append,
        "replace": lambda value: terms.__setitem__(0, value),
        "default": lambda value: setattr(program, "__defaults__", (value,)),
        "option": lambda value: model.options.update(power=2) if value else model.options.clear(),
        "attribute": lambda value: setattr(model, "bias", value),
        "buffer": lambda value: model.shift.add_(value),
        "new buffer": lambda value: setattr(model, "shift", torch.ones(2) * value),
        "parameter": lambda value: model.layers[0].weight.data.mul_(value),
        "frozen": lambda value: model.requires_grad_(bool(value)),
        "training": lambda value: model.train(bool(value)),
        "records": lambda value: setattr(model, "records", bool(value)),
        "layer": lambda value: model.layers.append(nn.Tanh()),
    }
    return model, program, changes


NUMBERS = st.sampled_from([0, 1, 2, 1.0, 0.5, True, torch.tensor(3.0)])
CHANGES = st.lists(st.tuples(st.sampled_from(sorted(make_world()[2])), NUMBERS), max_size=2)
CALLS = st.tuples(st.sampled_from([2, 2, 1, 3, 5]), st.booleans(), st.lists(NUMBERS, max_size=1), st.booleans())


@pytest.mark.filterwarnings("ignore:.*recompile_limit")
@settings(max_examples=30)
@given(st.lists(st.tuples(CHANGES, CALLS), min_size=2, max_size=5))
def test_no_change_between_calls_makes_a_difference(steps):
    def run(compiles):
        globals().update(GAIN=1)
        model, program, changes = make_world()
        function, results = torch_fake.compile(program, backend="eager") if compiles else program, []
        for updates, (rows, is_aliased, scale, flip) in steps:
            for name, value in updates:
                changes[name](value)
            x = torch.randn(rows, 2, requires_grad=True)
            output = function(x, x if is_aliased else torch.randn(2), *scale, flip=flip)
            output.sum().backward()
            results.append((output, x.grad, [each.grad for each in model.parameters()], model.calls))
        return results

    assert same(run(False), run(True), tol=0, equal_nan=True)
