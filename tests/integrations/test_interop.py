"""torch's own tools on our fakes."""

import contextlib
import io

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import aot_function, make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import aot_export_module
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torch_fake import FakeTensorMode, UnsupportedFakeTensorException, is_fake, maybe_get_fake_mode

GPU = torch.device("cuda:0")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 16)
        self.scale = torch.ones(16, device=GPU, dtype=torch.half)

    def forward(self, x):
        y = self.project(x) + torch.arange(16, device=x.device) + torch.ones(16).to(x)
        y = y * self.scale + torch.tensor(1, device=x.device)
        return (F.scaled_dot_product_attention(y, y, y).sum(),)


class Branching(nn.Linear):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x @ self.weight, lambda x: x + self.bias, (x,))


def on_gpu(make=Attention):
    with FakeTensorMode() as mode:
        return mode, make().to(GPU, torch.half), torch.randn(2, 4, 8, 16, device=GPU, dtype=torch.half)


def assert_says_cuda(module):
    values = [node.meta.get("val") for node in module.graph.nodes]
    tensors = [each for each in values if isinstance(each, torch.Tensor)]
    assert any(each.is_cuda for each in tensors) and not any(each.is_meta for each in tensors)
    assert {each.device.type for each in tensors} <= {"cpu", "cuda"} and "'meta'" not in module.code


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("inside", [True, False])
def test_export_of_trainable_gpu_weights(inside, strict):
    mode, model, x = on_gpu()
    with mode if inside else contextlib.nullcontext():
        program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("n", max=64)},), strict=strict)
    assert_says_cuda(program.graph_module)
    with mode:
        assert program.module()(torch.cat([x, x]))[0].device == GPU


def test_an_exported_program_is_decomposed_after_the_mode():
    _, model, x = on_gpu()
    assert_says_cuda(torch.export.export(model, (x,)).run_decompositions().graph_module)


@pytest.mark.parametrize("inside", [True, False])
def test_a_joint_graph_has_cudas_kernels(inside):
    mode, model, x = on_gpu()
    with mode if inside else contextlib.nullcontext():
        graph, _ = aot_export_module(model, (x,), trace_joint=True, output_loss_index=0)
    assert_says_cuda(graph)
    assert "_scaled_dot_product_flash_attention_backward" in graph.code


@pytest.mark.parametrize("inside", [True, False])
def test_export_keeps_both_sides_of_cond(inside):
    mode, model, x = on_gpu(lambda: Branching(16, 16))
    with mode if inside else contextlib.nullcontext():
        program = torch.export.export(model, (x,))
    module, real = program.module(), Branching(16, 16)
    assert "higher_order.cond" in module.code
    module.load_state_dict(real.state_dict(), assign=True)
    ones = torch.ones(x.shape)
    assert_close((module(ones), module(-ones)), (ones @ real.weight, real.bias - ones))


def test_a_saved_program_loads_with_fake_weights_and_replaces_no_real_file(tmp_path):
    _, model, x = on_gpu()
    program, path, buffer = torch.export.export(model, (x,)), tmp_path / "model.pt2", io.BytesIO()
    torch.export.save(program, buffer)
    loaded = torch.export.load(io.BytesIO(buffer.getvalue()))
    assert all(is_fake(each) and each.device == GPU for each in loaded.state_dict.values())
    for _ in range(2):
        torch.export.save(program, path)
    path.write_bytes(b"trained weights")
    with pytest.raises(UnsupportedFakeTensorException, match="real file"):
        torch.export.save(program, path)
    assert path.read_bytes() == b"trained weights"


def test_aot_function_runs_forward_and_backward(mode):
    x = torch.randn(3, 3, device=GPU, requires_grad=True)
    aot_function(lambda x: (x @ x).sin(), lambda graph, _: make_boxed_func(graph))(x).sum().backward()
    assert mode.is_our_fake(x.grad) and x.grad.device == GPU


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}])
def test_make_fx_records_operators_on_weights(mode, options):
    weight = torch.randn(3, device=GPU)
    graph = make_fx(lambda x: x * weight.sin().cpu().cuda(), _allow_non_fake_inputs=True, **options)(weight + 1)
    assert "aten.sin" in graph.code and "'meta'" not in graph.code


def test_a_pass_finds_our_mode_and_propagates_in_it():
    mode, _, x = on_gpu()
    assert detect_fake_mode([x]) is mode and detect_fake_mode([torch.ones(1)]) is None
    graph = torch.fx.symbolic_trace(lambda x: x.sum(0))
    FakeTensorProp(graph, mode).propagate(x)
    assert mode.is_our_fake(graph.graph.output_node().args[0].meta["val"])


def test_torchs_fakes_count_as_fake():
    value = next(iter(make_fx(torch.neg, tracing_mode="fake")(torch.ones(1)).graph.nodes)).meta["val"]
    assert is_fake(value) and maybe_get_fake_mode(value) is value.fake_mode and not is_fake(torch.ones(1))


@pytest.mark.parametrize("inside", [True, False])
def test_the_users_backend_gets_a_graph(inside):
    mode, model, x = on_gpu()
    seen = []

    def backend(graph, inputs, mode):
        seen.append(mode)
        return graph.forward

    with mode if inside else contextlib.nullcontext():
        (loss,) = torch.compile(model, backend=backend, mode="mine")(x)
    loss.backward()
    assert seen == ["mine"] and model.project.weight.grad.device == GPU


def test_a_backend_made_of_aot_autograd_gets_forward_and_backward(mode):
    seen, layer = [], nn.Linear(3, 3, device=GPU)
    backend = aot_autograd(fw_compiler=lambda graph, _: seen.append(graph) or make_boxed_func(graph))
    torch.compile(layer, backend=backend)(torch.randn(2, 3, device=GPU)).sum().backward()
    assert len(seen) == 2 and layer.weight.grad.device == GPU


def test_a_mode_above_ours_may_decline(mode):
    class Declining(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return NotImplemented if types else func(*args, **kwargs or {})

    x = torch.randn(2, 3)
    with Declining():
        assert x.t().shape == (3, 2)


def test_inductors_kernels_never_meet_a_fake():
    compiled = torch.compile(lambda x: x.sin() + 1)
    with FakeTensorMode() as mode:
        inside = compiled(x := torch.ones(2))
    assert mode.is_our_fake(inside) and mode.is_our_fake(compiled(x))


def test_make_fx_and_fake_tensor_prop_bind_sizes_that_depend_on_data():
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        graph = make_fx(lambda x: x.nonzero())(x := torch.randn(5))
        FakeTensorProp(graph, mode).propagate(x + 1)
    node = graph.graph.output_node().args[0]
    assert node.meta["unbacked_bindings"] and isinstance(node.meta["val"].shape[0], torch.SymInt)


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_a_table_on_meta_takes_indices_on_the_cpu_as_in_eager(layer):
    def program():
        result = layer(10, 3, device="meta")(torch.tensor([[1, 2]]))
        return result.shape, result.device

    expected = program()
    with FakeTensorMode():
        assert program() == expected
