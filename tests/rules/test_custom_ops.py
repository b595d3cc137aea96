import pytest
import torch
from oracle import agrees
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch_fake import (
    DynamicOutputShapeException,
    FakeTensorMode,
    UnsupportedOperatorException,
    register_rule,
    route_of,
)
from torch_fake.engine import operators
from torch_fake.engine.inference.fallback import MAX_FALLBACK_BYTES

aten = torch.ops.aten


@torch.library.custom_op("tested::pair", mutates_args=())
def pair(x: Tensor, copies: int) -> tuple[Tensor, Tensor]:
    return x.repeat(copies, 1).t(), torch.zeros(1, dtype=torch.long)


@pair.register_fake
def _(x, copies):
    assert not x.is_meta
    return x.repeat(copies, 1).t(), torch.empty(1, dtype=torch.long, device="cpu")


@torch.library.custom_op("tested::positive", mutates_args=())
def positive(x: Tensor) -> Tensor:
    return x[x > 0]


@positive.register_fake
def _(x):
    return x.new_empty(torch.library.get_ctx().new_dynamic_size(max=x.numel()))


@torch.library.custom_op("tested::bump", mutates_args=["x"])
def bump(x: Tensor) -> None:
    x.add_(1)


@torch.library.custom_op("tested::noisy_tile", mutates_args=())
def noisy_tile(x: Tensor, copies: int) -> Tensor:
    return x.repeat(copies) + torch.rand(1)


@torch.library.custom_op("tested::negative", mutates_args=())
def negative(x: Tensor) -> Tensor:
    return x[x < 0]


@pytest.fixture
def own_rules():
    yield
    operators.USER_RULES.clear()
    operators.OPERATORS.clear()


def test_a_fake_kernel_sees_real_devices_and_is_cached():
    agrees(lambda: pair(torch.ones(3), 2))
    with FakeTensorMode() as mode:
        x = torch.randn(3, device="cuda:1")
        assert [str(output.device) for output in pair(x, 2)] == ["cuda:1", "cpu"]
        hits = mode.cache_info().hits
        pair(x, 2)
        assert mode.cache_info().hits == hits + 1


def test_a_fake_kernels_own_temporaries_take_no_gpu_memory(mode):
    x = torch.randn(128, device="cuda")
    pair(x, 1)
    assert torch.cuda.max_memory_allocated() == 2 * 512


def test_sizes_that_depend_on_data_are_new_symbols_or_refused():
    with FakeTensorMode(shape_env=ShapeEnv()):
        x = torch.randn(5)
        assert str(positive(x).shape[0]) != str(positive(x).shape[0])
    with FakeTensorMode(), pytest.raises(DynamicOutputShapeException, match=r"tested\.positive"):
        positive(torch.randn(5))


def test_an_op_that_only_mutates_needs_no_rule_and_forgets_the_value(mode):
    x = torch.zeros(2**30)
    bump(x)
    assert x.constant is None


def test_fallback_runs_the_real_kernel_and_leaves_the_generator_alone():
    agrees(lambda: noisy_tile(torch.ones(3), 2))
    state = torch.get_rng_state()
    with FakeTensorMode():
        tiled = noisy_tile(torch.ones(5, device="cuda"), 3)
    assert (tiled.shape, tiled.device.type, tiled.constant) == ((15,), "cuda", None)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("size", "copies"), [(MAX_FALLBACK_BYTES, 1), (4, 2**40)])
def test_fallback_refuses_large_inputs_and_large_outputs(mode, size, copies):
    with pytest.raises(UnsupportedOperatorException, match="register_rule"):
        noisy_tile(torch.empty(size), copies)


def test_fallback_can_be_forbidden():
    with FakeTensorMode(allow_fallback_kernels=False), pytest.raises(UnsupportedOperatorException):
        noisy_tile(torch.ones(3), 2)


def test_fallback_never_makes_up_a_size_that_depends_on_data(mode):
    with pytest.raises(DynamicOutputShapeException):
        negative(torch.randn(6))


def test_fallback_refuses_an_alias_that_the_schema_hides(mode):
    with torch.library._scoped_library("hidden", "DEF") as library:
        library.define("same(Tensor x) -> Tensor")
        library.impl("same", lambda x: x.view(-1), "CPU")
        with pytest.raises(UnsupportedOperatorException, match="alias"):
            torch.ops.hidden.same(torch.ones(2))


def test_a_users_rule_comes_first_even_after_the_op_was_cached(mode, own_rules):
    x = torch.empty(2**30)
    x.neg()
    register_rule(noisy_tile)(lambda x, copies: x.new_empty(len(x) * copies))
    register_rule("aten::neg")(lambda x: x.new_empty(7))
    assert (noisy_tile(x, 2).shape, x.neg().shape) == ((2**31,), (7,))
    assert route_of(aten.neg).kind == "user rule"


@pytest.mark.parametrize(
    ("op", "kind"),
    [
        (aten.linear, "composite"),
        (aten.nonzero, "handler"),
        (aten.mm, "rule"),
        (pair, "fake kernel"),
        (bump, "mutation only"),
        (noisy_tile, "fallback"),
    ],
)
def test_routes(op, kind):
    assert route_of(op).kind == kind


def test_torchvision_ops():
    ops = pytest.importorskip("torchvision.ops")

    def program():
        image = torch.randn(1, 4, 8, 8, requires_grad=True)
        boxes = torch.tensor([[0.0, 0, 0, 4, 4], [0.0, 1, 1, 6, 6]])
        pooled = [pool(image, boxes, 2) for pool in (ops.roi_align, ops.roi_pool, ops.ps_roi_align, ops.ps_roi_pool)]
        deformed = ops.deform_conv2d(image, torch.randn(1, 18, 6, 6), torch.randn(5, 4, 3, 3))
        sum(each.sum() for each in (*pooled, deformed)).backward()
        return pooled, deformed, image.grad

    agrees(program)
    with FakeTensorMode(shape_env=ShapeEnv()):
        assert isinstance(ops.nms(torch.rand(9, 4), torch.rand(9), 0.5).shape[0], torch.SymInt)
