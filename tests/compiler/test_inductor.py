import logging

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_fake
from torch_fake.testing import CompileCounterWithBackend


def test_inductor_compiles_a_dynamic_graph_with_gradients():
    def program(x):
        total.add_(1)
        return (x * weight).reshape(x.shape[0] * 2, -1).sin().sum(0) / x.shape[0]

    weight, total, backend = nn.Parameter(torch.randn(4)), torch.zeros(()), CompileCounterWithBackend("inductor")
    compiled = torch_fake.compile(program, backend=backend, fullgraph=True)
    for rows in (3, 5, 11):
        x = torch.randn(rows, 4, requires_grad=True)
        torch._dynamo.mark_dynamic(x, 0)
        ours, theirs = ((y, torch.autograd.grad(y.square().sum(), (x, weight))) for y in (compiled(x), program(x)))
        assert_close(ours, theirs)
    assert backend.frame_count == 1 and total == 6


def writes_the_first(a, b):
    return a.mul_(2) + b


def computed(*shape):
    return torch.randn(shape, requires_grad=True) * 1


@pytest.mark.parametrize(
    ("program", "make", "obstacle"),
    [
        (writes_the_first, lambda: (computed(4, 2)[:, 0], computed(1).expand(4)), None),
        (writes_the_first, lambda: torch.randn(2, 4).unbind(), None),
        (writes_the_first, lambda: ((x := torch.randn(2, 8))[0, :4], x[0, 2:6]), "shares its memory"),
        (writes_the_first, lambda: ((x := computed(8))[:4], x[2:6]), "shares its memory"),
        (lambda x: x * 2, lambda: (torch.randn(4, dtype=torch.cfloat).conj().imag,), "negative view"),
        (lambda x: x.as_strided((2,), (1,), 4) * 2, lambda: (torch.randn(9)[3:7],), "storage offset"),
    ],
)
def test_inputs_that_are_views(program, make, obstacle, caplog):
    def outcome(function):
        torch.manual_seed(0)
        inputs = make()
        return function(*inputs), inputs

    with caplog.at_level(logging.INFO, "torch_fake.compiler"):
        assert_close(outcome(torch_fake.compile(program, fullgraph=True)), outcome(program))
    assert obstacle in caplog.text if obstacle else "without Inductor" not in caplog.text
