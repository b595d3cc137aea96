"""Side effects are replayed after the graph, and numbers that change are its inputs."""

import collections
import math
import operator
import types

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_fake
from torch_fake.testing import CompileCounter, same

CALLS = 0
X = torch.arange(1.0, 4.0)


def bump(x, s):
    global CALLS
    CALLS += 1
    s.count += 1
    return x * s.count + CALLS


def extend_in_place(x, s):
    s.log += [x + 1]
    return x


def store(x, s):
    s.table["a"] = {"new": [x.sin()]}
    s.order[len(s.order)] = s.table["a"]
    return x


def delete(x, s):
    if "a" in s.table:
        del s.table["a"]
    return x + 1


def swap(x, s):
    s.log, s.spare = s.spare, s.log
    return x * len(s.table)


ACTIONS = [
    bump, extend_in_place, store, delete, swap,
    lambda x, s: s.log.append(x * 2) or x,
    lambda x, s: x + s.log.pop() if s.log else x,
    lambda x, s: x + s.log[-1] if s.log else x,
    lambda x, s: s.log.reverse() or x * len(s.log),
    lambda x, s: s.window.append(x) or sum(s.window),
    lambda x, s: x * s.table.setdefault("b", 3),
    lambda x, s: s.table.update(b=len(s.log)) or x,
    lambda x, s: s.table.clear() or x,
    lambda x, s: s.order.move_to_end(0) or x * next(iter(s.order)),
    lambda x, s: s.seen.add(len(s.log)) or x * len(s.seen),
    lambda x, s: setattr(s, "last", x - 1) or s.last,
    lambda x, s: x + getattr(s, "last", 0) + s.count,
]  # fmt: skip


def new_state():
    globals().update(CALLS=0)
    state = types.SimpleNamespace(count=0, log=[], spare=[X], table={}, seen=set())
    state.order, state.window = collections.OrderedDict({0: None, -1: None}), collections.deque(maxlen=2)
    return state


@settings(max_examples=15)
@given(st.lists(st.sampled_from(ACTIONS), min_size=1, max_size=4))
def test_any_effects_in_any_order(actions):
    def program(x, state):
        for action in actions:
            x = action(x, state)
        return x + 1

    def history(function):
        state = new_state()
        return [repr((function(X + call, state), state, CALLS)) for call in range(4)]

    assert history(torch_fake.compile(program, backend="eager", fullgraph=True)) == history(program)


def test_a_counter_and_a_log_need_few_graphs():
    state, counter = new_state(), CompileCounter()
    compiled = torch_fake.compile(lambda x: state.log.append(bump(x, state)), backend=counter, fullgraph=True)
    for _ in range(20):
        compiled(X)
    assert same(state.log, [X * call + call for call in range(1, 21)]) and counter.frame_count == 3


@pytest.mark.filterwarnings("error")
def test_a_frame_that_breaks_its_own_guards_goes_on_in_segments():
    log, counter = [], CompileCounter()
    compiled = torch_fake.compile(lambda x: log.append(0) or x * len(log), backend=counter, recompile_limit=2)
    assert [compiled(X)[0].item() for _ in range(9)] == list(range(1, 10)) and counter.frame_count == 4


@pytest.mark.parametrize("writes", [False, True])
def test_only_the_effects_before_an_error_happen(writes):
    log, total = [], torch.zeros(())

    def program(index):
        log.append("before")
        if writes:
            total.add_(1)
        log.append(X[index].sum())

    compiled = torch_fake.compile(program, backend="eager")
    compiled(torch.tensor([1]))
    with pytest.raises(IndexError):
        compiled(torch.tensor([9]))
    assert log == ["before", 2, "before"] and total == 2 * writes


def test_a_custom_operator_sees_the_effects_before_it():
    context = {"scale": 1}

    @torch.library.custom_op("test_effects::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * context["scale"]

    scaled.register_fake(torch.empty_like)
    assert same(torch_fake.compile(lambda x: context.update(scale=5) or scaled(x + 1), backend="eager")(X), X * 5 + 5)


FLOATS = [0.1 * step for step in range(1, 13)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_floats_are_inputs_and_keep_every_bit(dtype):
    def program(x, rate):
        y = (1 - rate) * x + rate / x - (rate**2 - x) / (rate * 0.1 * 3)
        y *= rate
        return y.double().sum() * rate if rate > 0 else y, rate * 0.7

    compiled, x = torch_fake.compile(program, backend=(counter := CompileCounter())), X.to(dtype)
    for rate in (*FLOATS, -1.0, -2.0):
        assert same(compiled(x, rate), program(x, rate), tol=0)
    assert counter.frame_count == 3


def test_an_int_is_a_symbol_in_slices_and_sizes():
    def program(x, at):
        return x[: at + 1].sum() * torch.arange(at) + x[at] + x.view(1, -1)[None, ..., at], at * 2

    compiled, x = torch_fake.compile(program, backend=(counter := CompileCounter())), torch.arange(20.0)
    for at in (*range(2, 15), 0):
        assert same(compiled(x, at), program(x, at), tol=0)
    assert counter.frame_count == 3


@pytest.mark.parametrize(
    "program",
    [
        lambda x, n: x * math.exp(n),
        lambda x, n: (x.long() * n, x.half().sum() * n),
        lambda x, n: (F.leaky_relu(-x, n), x.clamp(max=n), torch.tensor([n]), x**n),
        lambda x, n: (x + 1, f"{n}", "%s" % n, str([n]), {n: 1}, round(n), type(n)),  # noqa: UP031
        lambda x, n: x * isinstance(n, (int, float)) + [1, 2, 3, 4, 5, 6][int(n)] + sum(range(int(n))),
        lambda x, n: x * max(n, 3) + operator.mod(n, 2) + (n in (3, 4.0)) + (n // 2) + divmod(-n, 3)[1],
    ],
)
def test_what_a_symbol_cannot_do_is_done_with_the_number(program):
    for numbers in ((2, 3, 4), (2.5, 3.5, 4.0)):
        compiled = torch_fake.compile(program, backend="eager", fullgraph=True)
        assert [repr(compiled(X, n)) for n in numbers] == [repr(program(X, n)) for n in numbers]
