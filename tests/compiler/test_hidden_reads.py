"""State that a function reads without a frame of its own, and work whose order a graph must not change."""

import contextlib
import functools
import types

import pytest
import torch

import torch_fake

compiled = functools.partial(torch_fake.compile, backend="eager")
ONES = torch.ones(4)


def counted(function):
    graphs = []
    return torch_fake.compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph), graphs


@pytest.mark.parametrize("getter", [dict.get, dict.__getitem__])
def test_a_dot_dict_is_guarded_by_key(getter):
    class DotDict(dict):
        __getattr__, __setattr__ = getter, dict.__setitem__

    config = DotDict(inner=DotDict(scale=1), other=0)
    f, graphs = counted(lambda x: x * config.inner.scale)
    f(ONES)
    config.other = 1
    assert f(ONES)[0] == 1 and len(graphs) == 1
    config.inner.scale = 5
    assert f(ONES)[0] == 5 and len(graphs) == 2


def test_a_key_that_a_dot_dict_gains():
    config = type("DotDict", (dict,), {"__getattr__": dict.get})()
    f = compiled(lambda x: x * (config.scale or 1))
    f(ONES)
    config["scale"] = 5
    assert f(ONES)[0] == 5


@pytest.mark.parametrize("kind", ["bound", "partial", "module", "item"])
def test_special_methods_borrowed_from_elsewhere(kind):
    state = types.SimpleNamespace(scale=1)
    if kind == "module":
        proxy = types.ModuleType("proxy")
        proxy.__getattr__ = vars(state).get
    elif kind == "item":
        proxy = state = type("Proxy", (), {"__getitem__": object.__getattribute__})()
        state.scale = 1
    else:
        reader = vars(state).get if kind == "bound" else staticmethod(functools.partial(getattr, state))
        proxy = type("Proxy", (), {"__getattr__": reader})()
    f = compiled(lambda x: x * (proxy["scale"] if kind == "item" else proxy.scale))
    f(ONES)
    state.scale = 5
    assert f(ONES)[0] == 5


@pytest.mark.parametrize("use", [lambda x, n: x[:n] * 1, lambda x, n: x[None, :n] * 1, lambda x, n: x.new_ones((n,))])
def test_an_index_that_torch_asks_for(use):
    class Cursor:
        at = 1

        def __index__(self):
            return self.at

    cursor = Cursor()
    f = compiled(lambda x: use(x, cursor))
    f(ONES)
    cursor.at = 3
    assert f(ONES).shape == use(ONES, 3).shape


def test_sizes_are_rounded_half_to_even():
    f, graphs = counted(lambda x: x * round(x.shape[0] * 5, -1))
    assert [f(torch.ones(n))[0] for n in range(2, 12)] == [round(n * 5, -1) for n in range(2, 12)]
    assert len(graphs) == 2


@pytest.mark.parametrize("read", [torch.clone, lambda w: torch.tensor(w.tolist())])
def test_a_cache_is_filled_after_the_write_before_it(read):
    w = torch.zeros(4)
    snapshot = functools.cache(lambda: read(w))
    f = compiled(lambda x: w.add_(x) * 0 + snapshot())
    assert f(ONES)[0] == 1


def test_a_cache_is_refilled_after_the_write_before_it():
    w = torch.zeros(4)
    snapshot = functools.cache(lambda: w.clone())
    f = compiled(lambda x: w.add_(x) * 0 + snapshot())
    snapshot()
    assert f(ONES)[0] == 0
    snapshot.cache_clear()
    assert f(ONES)[0] == 2


def test_a_cache_draws_in_its_turn():
    def run(wrap):
        noise = functools.cache(lambda: torch.rand(4))
        torch.manual_seed(0)
        return wrap(lambda x: torch.rand(4) - noise() + x)(ONES)

    assert torch.equal(run(compiled), run(lambda f: f))


def test_a_cache_of_constants_stays_in_the_graph():
    w, ramp = torch.zeros(4), functools.cache(lambda: torch.tensor([0.0, 1, 2, 3]).mul_(2)[:])
    f, graphs = counted(lambda x: w.add_(x) + torch.rand(4) * 0 + ramp())
    assert f(ONES).tolist() == [1, 3, 5, 7] and len(graphs) == 1


@pytest.mark.parametrize("style", ["finally", "generator", "class"])
def test_cleanup_runs_when_an_operator_fails(style):
    calls = torch.zeros(())

    @contextlib.contextmanager
    def counting():
        try:
            yield
        finally:
            calls.add_(1)

    class Counting:
        def __enter__(self):
            pass

        def __exit__(self, *error):
            calls.add_(1)

    def with_finally(x, index):
        try:
            return x[index]
        finally:
            calls.add_(1)

    def with_manager(x, index):
        with counting() if style == "generator" else Counting():
            return x[index]

    with pytest.raises(IndexError):
        compiled(with_finally if style == "finally" else with_manager)(ONES, torch.tensor([9]))
    assert calls == 1
