"""Corners of torch that a fake has to follow as a real tensor does."""

import contextlib
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

import torch_fake
from torch_fake import FakeTensorMode, is_fake
from torch_fake.sanitizer import CUDASanitizer


def same_as_real(program):
    with FakeTensorMode():
        found = program()
    assert found == program()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_copy_into_a_wrapper_subclass(device):
    with FakeTensorMode():
        target = TwoTensor(torch.zeros(2, device=device), torch.zeros(2, device=device))
        target.copy_(TwoTensor(torch.ones(2), torch.full((2,), 2.0)))
        assert (target.a.tolist(), target.b.tolist()) == ([1, 1], [2, 2])


def test_copy_into_a_real_tensor_goes_to_its_fake():
    real = torch.zeros(2)
    with FakeTensorMode(allow_non_fake_inputs=True):
        real.copy_(torch.ones(2))
        assert (real + 0).tolist() == [1, 1]
    assert real.tolist() == [0, 0]


def test_a_model_quantised_by_torchao_loads_its_state():
    quantization = pytest.importorskip("torchao.quantization")
    with FakeTensorMode(gpu="h100"):
        model = nn.Sequential(nn.Linear(64, 64, device="cuda", dtype=torch.bfloat16))
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        assert not model.load_state_dict(model.state_dict()).missing_keys


@pytest.mark.parametrize("dtype", [torch.float32, None])
def test_conversion_keeps_the_dtype_of_gradients(dtype):
    real = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    real.grad_dtype = dtype
    real.grad = torch.ones(3)
    fake = FakeTensorMode().from_tensor(real)
    assert (fake.grad_dtype, fake.grad.dtype) == (dtype, torch.float32)


@pytest.mark.parametrize("make", [torch.ones, lambda n: torch.ones(n).to_sparse(), lambda n: nn.Linear(1, n).bias])
def test_converted_and_adopted_tensors_can_be_swapped(make):
    first, second = make(2), make(3)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = mode.from_tensor(first)
        first * 2
    torch.utils.swap_tensors(first, second)
    assert mode.from_tensor(second) is fake and mode.from_tensor(first).shape == (3,)


def test_the_fakes_of_dead_views_do_not_pile_up():
    mode, real = FakeTensorMode(), torch.ones(200)
    fakes = [weakref.ref(mode.from_tensor(real[index])) for index in range(200)]
    gc.collect()
    assert sum(fake() is not None for fake in fakes) <= 4


def test_conversion_inside_transforms():
    mode, seen = FakeTensorMode(), []

    def look(x):
        fake = mode.from_tensor(x)
        seen.append((is_fake(fake), fake.shape, fake.requires_grad) == (True, x.shape, x.requires_grad))
        return x.sum()

    torch.vmap(look, in_dims=1)(torch.ones(3, 4))
    torch.vmap(torch.func.grad(look))(torch.ones(3, 4))
    torch.func.functionalize(look)(torch.ones(3))
    assert seen == [True] * 3


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "function", [lambda x: 7 * x, lambda x: x + 1, lambda x: x / 2.5, lambda x: x * torch.tensor(3.0), lambda x: 1 - x]
)
def test_forward_ad_with_numbers(function, device):
    def tangents(device):
        x, direction = torch.arange(3.0, device=device), torch.ones(3, device=device)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction))).tangent
        return tangent.tolist(), torch.func.jvp(function, (x,), (direction,))[1].tolist()

    expected = tangents("cpu")
    with FakeTensorMode():
        assert tangents(device) == expected


def test_a_storage_from_a_buffer_keeps_its_bytes():
    same_as_real(lambda: torch.ByteTensor(torch.UntypedStorage.from_buffer(b"abcd", dtype=torch.uint8)).tolist())


def test_new_of_a_sparse_tensor_on_the_gpu():
    def made(device):
        sparse = torch.eye(3, dtype=torch.float64, device=device).to_sparse()
        parts = sparse.indices(), sparse.values()
        tensors = [sparse.new(), sparse.new(2, 5), sparse.new(sparse.shape), sparse.new(*parts, (4, 4))]
        return [(each.shape, each.dtype, each.layout, each.device == sparse.device) for each in tensors]

    expected = made("cpu")
    with FakeTensorMode():
        assert made("cuda") == expected


@pytest.mark.parametrize("by_attribute", [False, True])
def test_views_of_a_leaf_that_is_a_view(by_attribute):
    def program():
        flat = torch.zeros(12)
        weight = flat.view(3, 4)
        setattr(weight, "requires_grad", True) if by_attribute else weight.requires_grad_()
        row = weight[0]
        row.sum().backward()
        with torch.no_grad():
            weight.add_(1)
        doubled = row * 2
        return weight._base is flat, row._base is flat, weight.is_leaf, doubled.requires_grad, flat.tolist()

    same_as_real(program)


def test_prims_move_tensors_between_devices():
    with FakeTensorMode():
        moved = torch.ops.prims.device_put(torch.arange(2), torch.device("cuda", 1))
        assert (moved.device, torch.ops.prims.device_put(moved, torch.device("cpu")).tolist()) == (moved.device, [0, 1])
        assert moved.device == torch.device("cuda", 1)


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize(
    "build",
    [
        lambda x: torch.tensor([x, x]),
        lambda x: torch.tensor(data=((x, 2), (3, x))),
        lambda x: torch.as_tensor([[x]]),
        lambda x: torch.asarray([x]),
        lambda x: torch.Tensor([x]),
        lambda x: torch.LongTensor([[x], [x]]),
        lambda x: x.new([x]),
        lambda x: x.new_tensor([x]),
        lambda x: torch.eye(3)[:, [x, x]],
        lambda x: torch.eye(3)[[x] * 40],
        lambda x: x.type(torch.FloatTensor),
    ],
)
def test_lists_of_tensors_become_tensors(build, shape):
    def program():
        built = build(torch.ones(shape, dtype=torch.long))
        return built.dtype, built.tolist(), isinstance(built, torch.FloatTensor)

    with FakeTensorMode():
        torch.empty(1, device="cuda")  # from here on, fakes are indexed in Python
    same_as_real(program)


@pytest.mark.parametrize("library", ["cloudpickle", "dill"])
def test_functions_that_name_torchs_modules_can_be_pickled(library):
    pickler, namespace = pytest.importorskip(library), {}
    exec("import torch; from torch import cuda; f = lambda: (torch.ones(1).item(), cuda.__name__)", namespace)
    with FakeTensorMode():
        data = pickler.dumps(namespace["f"], **({"recurse": True} if library == "dill" else {}))
    assert pickle.loads(data)() == (1, "torch.cuda")


def test_a_race_names_each_argument():
    with CUDASanitizer(raise_errors=False) as sanitizer:
        x = torch.ones(4, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.addcmul(x[:2], x[:2], x[2:])
    (error,) = sanitizer.errors
    assert [access.argument for access in error.accesses] == ["self", "tensor1", "tensor2"]
    assert "It also reads tensor2" in str(error)


@pytest.mark.parametrize("bounds", [(0, 1, -0.1, 0.1), (0, 0.02, -2, 2), (1, 2, 0, 9), (0, 1, 6, 7), (0, 1, -21, -20)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_traced_truncated_normal_has_eagers_distribution(bounds, dtype):
    def draw(x):
        return nn.init.trunc_normal_(torch.empty_like(x), *bounds)

    torch.manual_seed(0)
    x = torch.zeros(20_000, dtype=dtype)
    with pytest.warns(UserWarning) if abs(bounds[2]) > 5 else contextlib.nullcontext():
        eager = draw(x)
    traced, levels = torch_fake.trace(draw, x)(x), torch.tensor([0.02, 0.25, 0.5, 0.75, 0.98], dtype=dtype)
    assert bounds[2] <= traced.min() and traced.max() <= bounds[3]
    torch.testing.assert_close(traced.quantile(levels), eager.quantile(levels), rtol=0, atol=0.2 * eager.std().item())


def test_a_truncated_normal_is_eagers_when_propagated_or_compiled():
    def draw():
        return nn.init.trunc_normal_(torch.empty(100), a=-0.5, b=0.5).tolist()

    torch.manual_seed(0)
    expected = draw()
    torch.manual_seed(0)
    with FakeTensorMode(propagate_real_tensors=True):
        assert draw() == expected
    assert torch_fake.compile(draw, backend="eager")() == expected
