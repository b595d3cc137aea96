import pytest
import torch
from oracle import agrees
from torch import func, nn
from torch._higher_order_ops import while_loop
from torch.utils.flop_counter import FlopCounterMode

from torch_fake import DynamicOutputShapeException


def loss(x):
    return (x @ x.t()).tanh().sum()


@pytest.mark.parametrize(
    "transformed",
    [
        func.grad(loss),
        func.vmap(func.grad(lambda row: loss(row[None]))),
        func.jacrev(torch.sin),
        func.hessian(loss),
        lambda x: func.jvp(loss, (x,), (torch.ones_like(x),)),
        func.functionalize(lambda x: x.clone().t().add_(1)[0]),
    ],
)
def test_function_transforms(transformed):
    agrees(lambda: transformed(torch.randn(3, 4)))


def test_per_sample_gradients_on_a_gpu(mode):
    model = nn.Sequential(nn.Linear(4, 5), nn.Dropout(), nn.LayerNorm(5)).cuda()
    gradient = func.grad(lambda weights, x: func.functional_call(model, weights, x).sum())
    batch = torch.randn(7, 4, device="cuda")
    gradients = func.vmap(gradient, (None, 0), randomness="different")(dict(model.named_parameters()), batch)
    assert (gradients["0.weight"].shape, gradients["0.weight"].device) == ((7, 5, 4), batch.device)


def test_cond_takes_a_known_branch(mode):
    x = torch.arange(3)
    assert torch.cond(x.sum() > 2, lambda x: x * 2, lambda x: x * 3, (x,)).tolist() == [0, 2, 4]


def test_cond_on_unknown_data_keeps_both_ways(mode):
    x, first, second = (torch.randn(3, 3, device="cuda", requires_grad=True) for _ in range(3))
    result = torch.cond(x.sum() > 0, lambda x: {"y": x @ first}, lambda x: {"y": x + second}, (x,))["y"]
    result.sum().backward()
    assert (result.shape, result.device, result.constant) == ((3, 3), x.device, None)
    assert first.grad.shape == second.grad.shape == (3, 3)


def test_cond_refuses_sides_that_differ(mode):
    x = torch.randn(4)
    with pytest.raises(RuntimeError, match="same dtype"):
        torch.cond(x[0] > 0, lambda x: x + 1, lambda x: x.half(), (x,))
    with pytest.raises(DynamicOutputShapeException):
        torch.cond(x[0] > 0, lambda x: x + 1, lambda x: x[1:] + 1, (x,))


def test_cond_below_another_mode(mode):
    x = torch.randn(4, 4)
    with FlopCounterMode(display=False):
        assert torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x + x, (x,)).shape == (4, 4)


def test_while_loop_runs_while_its_test_is_known(mode):
    count, x = while_loop(lambda i, x: i < 5, lambda i, x: (i + 1, x.sin()), (torch.tensor(0), torch.randn(2, 3)))
    assert (count.item(), x.shape) == (5, (2, 3))


def test_while_loop_on_unknown_data_has_an_unknown_count(mode):
    count, x = while_loop(lambda i, x: x.sum() < 9, lambda i, x: (i + 1, x * 2), (torch.tensor(0), torch.randn(3)))
    assert (count.constant, x.shape) == (None, (3,))
