import copy
import pickle
import sys
import threading

import pytest
import torch
from cuda_recording import logged
from torch import nn
from torch.cuda import current_device, device_count, is_available

from torch_fake import FakeTensor, FakeTensorMode

GPU0, GPU1 = torch.device("cuda", 0), torch.device("cuda", 1)


def real_torch():
    return (
        torch.cuda.is_available(), torch.cuda.is_initialized(), torch.cuda.device_count(), torch.version.cuda,
        torch.backends.cuda.is_built(), torch.backends.cudnn.is_available(), torch.accelerator.current_accelerator(),
        torch.get_device_module(), torch.device, torch.Generator, torch.Stream, torch.cuda.FloatTensor,
        id(torch.tensor), id(torch.zeros), hasattr(torch._C, "_cuda_getDeviceCount"), torch.cuda.default_generators,
        type(torch.tensor([1], device="meta")), torch.empty(1, device="meta:1").device,
        type(torch.UntypedStorage(4)), torch.tensor([torch.tensor(1)]).shape,
    )  # fmt: skip


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_other_threads_and_later_code_see_real_torch():
    before, tensor_attributes = real_torch(), dict(vars(torch.Tensor))
    with FakeTensorMode():
        torch.ones(2, device="cuda").type("torch.cuda.HalfTensor")
        assert real_torch()[:3] == (True, True, 8)
        assert in_thread(real_torch) == before
    assert real_torch() == before and dict(vars(torch.Tensor)) == tensor_attributes
    assert type(torch) is type(sys)
    if not torch.cuda.is_available():
        with pytest.raises((AssertionError, RuntimeError), match=r"not compiled with CUDA|driver|No CUDA"):
            torch.empty(1, device="cuda")


@pytest.mark.parametrize(("gpu", "capability", "has_bf16"), [("t4", (7, 5), False), ("h100", (9, 0), True)])
def test_properties_follow_the_preset(gpu, capability, has_bf16):
    with FakeTensorMode(gpu=gpu, gpu_count=2) as mode:
        assert is_available() and device_count() == torch.accelerator.device_count() == 2
        assert torch.cuda.get_device_capability(1) == capability
        assert gpu.upper() in torch.cuda.get_device_name()
        assert torch.cuda.get_device_properties("cuda:0").total_memory == mode.machine.preset.total_memory
        assert torch.cuda.is_bf16_supported(including_emulation=False) is has_bf16 and torch.cuda.is_bf16_supported()
        assert torch.get_device_module() is torch.cuda
        with pytest.raises(torch.AcceleratorError, match="invalid device ordinal"):
            torch.cuda.set_device(2)


def test_machine_without_gpus():
    with FakeTensorMode(gpu_count=0):
        assert not torch.cuda.is_available() and not torch.accelerator.is_available()
        torch.manual_seed(0)
        with pytest.raises(RuntimeError, match="No CUDA GPUs"):
            torch.cuda.current_device()


def test_build_looks_like_cuda(mode):
    assert int(torch.version.cuda.split(".")[0]) >= 12 and torch.backends.cuda.is_built()
    assert torch.backends.cudnn.is_available() and torch.backends.cudnn.version() > 90000
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        assert torch.backends.cudnn.benchmark and torch.backends.cudnn.is_acceptable(torch.ones(1, device="cuda"))
    with torch.cuda.nvtx.range("step"):
        assert torch.cuda.nvtx.range_push("inner") == torch.cuda.nvtx.range_pop() == 1
    assert torch.cuda.cudart().cudaProfilerStart() == torch.cuda.cudart().cudaProfilerStop() == 0


def test_current_device_belongs_to_a_thread(mode):
    def elsewhere():
        with mode:
            return current_device()

    torch.cuda.set_device(1)
    made = [torch.ones(1, device="cuda"), torch.tensor([1], device="cuda"), torch.ones(1).cuda()]
    made += [torch.as_tensor([1], device="cuda"), torch.ones(1).to("cuda"), torch.cuda.LongTensor([1])]
    with torch.device("cuda"):
        made += [torch.tensor([1]), nn.Linear(1, 1).weight]
    assert {each.device for each in made} == {GPU1} and made[0].get_device() == 1
    assert torch.tensor([1], device="cuda:0").device == GPU0
    assert in_thread(elsewhere) == 0
    with torch.accelerator.device_index(2):
        assert current_device() == 2
    assert torch.accelerator.current_device_index() == 1


def test_integer_devices(mode):
    host = torch.ones(2)
    made = [torch.zeros(2, device=1), torch.tensor([1], device=1), torch.ones_like(host, device=1), host.to(1)]
    made += [host.to(device=1), host.cuda(1), host.new_zeros(1, device=1), host.new_tensor([1], device=1)]
    made += [nn.Linear(1, 1).to(1).bias, nn.Linear(1, 1).cuda(1).bias, nn.Linear(1, 1, device=1).bias]
    made += [nn.LazyLinear(1).to(1).bias]
    assert {each.device for each in made} == {GPU1} == {torch.device(1)}


def test_stand_ins_pass_for_the_originals():
    zeros, device = torch.zeros, torch.device
    with FakeTensorMode():
        assert torch.zeros in {zeros} and torch.device == device and isinstance(GPU0, torch.device | None)
        assert pickle.loads(pickle.dumps((GPU0, torch.zeros))) == (GPU0, zeros) and copy.deepcopy(GPU0) == GPU0
        kept = torch.zeros
    assert type(kept(1)) is torch.Tensor


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_compiles_in_a_mode():
    def scripted(x: torch.Tensor, where: torch.device):
        return torch.zeros(2, device=torch.device("cpu")).to(where) + torch.tensor([1.0]) + x

    with FakeTensorMode():
        compiled = torch.jit.script(scripted)
    assert compiled(torch.ones(2), torch.device("cpu")).tolist() == [2, 2]


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize(
    "index",
    [[2, 0], [], [True, False, True], (slice(None), [1, 1]), ([0, 1], (2, 3)), range(2), [[0, 1], [1, 2]], (0, [[1]])],
)
def test_lists_as_indices(index):
    def program(device):
        tensor = torch.arange(12, device=device).view(3, 4)
        picked = tensor[index].tolist()
        tensor[index] = -1
        return picked, tensor.tolist()

    expected = program("cpu")
    with FakeTensorMode():
        assert program("cuda:1") == expected
        tensor = torch.arange(12, device="cuda").view(3, 4)
    assert tensor[index].tolist() == expected[0]


def test_default_device(mode):
    torch.set_default_device("cuda")
    try:
        assert torch.get_default_device() == torch.ones(1).device == torch.tensor([1]).device == GPU0
        assert torch.ones(2).new_tensor([1]).device == GPU0 and torch.ones(2).type() == "torch.cuda.FloatTensor"
    finally:
        torch.set_default_device(None)


def test_new_keeps_the_device(mode):
    tensor = torch.ones(2, dtype=torch.half, device="cuda:1")
    made = [tensor.new_tensor([1, 2]), tensor.new([1, 2]), tensor.new(2), tensor.new(tensor.shape), tensor.new_ones(2)]
    assert {(each.shape, each.dtype, each.device) for each in made} == {((2,), torch.half, GPU1)}
    assert made[0].tolist() == [1, 2] and tensor[[1, 0]].device == GPU1


def test_legacy_types(mode):
    tensor = torch.cuda.FloatTensor(2, 3)
    assert (tensor.shape, tensor.device, tensor.type()) == ((2, 3), GPU0, "torch.cuda.FloatTensor")
    assert isinstance(tensor, torch.cuda.FloatTensor) and not isinstance(tensor, torch.FloatTensor)
    for kind in ("torch.cuda.HalfTensor", torch.cuda.HalfTensor):
        assert torch.ones(1).type(kind).type() == "torch.cuda.HalfTensor"
    assert tensor.type(torch.LongTensor).type() == "torch.LongTensor" and tensor.type(torch.long).is_cuda
    assert torch.ones(1).type_as(tensor).device == GPU0
    assert all(isinstance(each, FakeTensor) for each in (torch.Tensor(3), torch.Tensor([1]), torch.LongTensor(2, 2)))


def test_literals_on_meta_and_pinned(mode):
    assert isinstance(torch.tensor([1.0], device="meta", requires_grad=True), FakeTensor)
    pinned = torch.tensor([1, 2], pin_memory=True)
    assert pinned.is_pinned() and pinned[1:].is_pinned() and pinned.tolist() == [1, 2]
    assert pinned.pin_memory() is pinned and not pinned.clone().is_pinned()
    on_gpu = pinned.cuda()
    assert on_gpu.to("cpu", non_blocking=True).is_pinned() and not on_gpu.cpu().is_pinned()
    with pytest.raises(RuntimeError, match=r"cannot pin 'torch.cuda.LongTensor'"):
        on_gpu.pin_memory()


def draw(**options):
    return torch.randint(1 << 30, (4,), device="cuda", **options).tolist()


def test_random_state(mode):
    torch.manual_seed(3)
    first, state, second = draw(), torch.cuda.get_rng_state(), draw()
    assert first != second and (state.shape, state.dtype) == ((16,), torch.uint8) and torch.cuda.initial_seed() == 3
    torch.cuda.set_rng_state(state)
    with torch.random.fork_rng([0]):
        assert draw() == second
    assert draw() == second
    torch.cuda.manual_seed(3)
    assert draw() == first


def test_generators(mode):
    generator = torch.Generator("cuda").manual_seed(5)
    assert isinstance(generator, torch.Generator) and generator.device.type == "cuda"
    twin = copy.deepcopy(generator)
    assert draw(generator=generator) == draw(generator=twin) != draw(generator=twin)
    assert torch.randn(3, device="cuda", generator=generator).is_cuda
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator but found 'cpu'"):
        torch.randn(3, device="cuda", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type"):
        torch.randn(3, generator=generator)


def test_event_time_is_not_made_up(mode):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with pytest.raises(ValueError, match="recorded"):
        start.elapsed_time(end)
    start.record(), end.record()
    elapsed = start.elapsed_time(end)
    assert f"{elapsed / 1000:.2f}" == "?"


def test_wrapper_subclasses_show_cuda(mode):
    from torch.testing._internal.two_tensor import TwoTensor

    pair = TwoTensor(torch.ones(2, device="cuda:1"), torch.ones(2, device="cuda:1")) * 2
    assert (pair.device, pair.is_cuda, pair.is_meta) == (GPU1, True, False)


@pytest.mark.parametrize("fused", [None, True])
def test_optimizer_takes_the_gpu_path(mode, fused):
    module = nn.Linear(2, 2).cuda()
    module(torch.randn(2, device="cuda")).sum().backward()
    with logged(mode) as log:
        nn.utils.clip_grad_norm_(module.parameters(), 1)
        torch.optim.AdamW(module.parameters(), fused=fused).step()
    assert {"_foreach_norm", "_fused_adamw_" if fused else "_foreach_lerp_"} <= set(log.ops)


def test_autograd_errors_name_cuda(mode):
    result = torch.ones(3, device="cuda", requires_grad=True).exp()
    result.add_(1)
    with pytest.raises(RuntimeError, match=r"\[torch.cuda.FloatTensor \[3\]\]"):
        result.sum().backward()


@pytest.mark.parametrize(
    "program",
    [
        lambda weight: setattr(weight, "grad", torch.ones(2, 3)),
        lambda weight: (weight * 2).backward(torch.ones(2, 3)),
        lambda weight: nn.LSTM(3, 3).cuda()(torch.ones(2, 3)),
        lambda weight: nn.GRU(3, 3).cuda()(weight, torch.ones(1, 3)),
        lambda weight: weight + torch.ones(3),
    ],
)
def test_device_mistakes_name_cuda(mode, program):
    with pytest.raises(RuntimeError, match="cuda:0") as error:
        program(torch.ones(2, 3, device="cuda", requires_grad=True))
    assert "meta" not in str(error.value)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_on_a_gpu(mode):
    parts = torch.zeros(1, 1, dtype=torch.long, device=1), torch.ones(1, device=1)
    assert torch.sparse_coo_tensor(*parts, (2,), device=1).device == GPU1
    assert torch.sparse_coo_tensor([[0]], [1.0], (2,), device=1).device == GPU1
    assert torch.sparse_csr_tensor([0, 1], [0], [1.0], (1, 2), device="cuda").device == GPU0


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_storage_on_a_gpu(mode):
    storage = torch.UntypedStorage(12, device="cuda:1")
    assert (storage.device, storage.nbytes()) == (GPU1, 12) and torch.cuda.FloatStorage(3).device == GPU0
    assert torch._C._nn._parse_to(torch.ones(1, device="cuda:1"))[0] == GPU1


def test_graph_replay_makes_outputs_unknown(mode):
    graph, input, counter = torch.cuda.CUDAGraph(), torch.ones(2, device="cuda"), torch.zeros((), device="cuda")
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        output = input * 2
        counter += 1
        with pytest.raises(torch.AcceleratorError, match="capturing"):
            input.cpu()
    counter.zero_()
    graph.replay()
    assert output.shape == (2,) and output.constant is None and counter.constant is None
    assert input.tolist() == [1, 1] and not torch.cuda.is_current_stream_capturing()


def test_graphed_callable(mode):
    module = torch.cuda.make_graphed_callables(nn.Linear(4, 3).cuda(), (torch.randn(2, 4, device="cuda"),))
    module(torch.randn(2, 4, device="cuda")).sum().backward()
    assert module.weight.grad.shape == (3, 4)


def test_profiler_records_the_host(mode):
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with pytest.warns(UserWarning, match="only the host"), torch.profiler.profile(activities=activities) as profile:
        torch.ones(2, device="cuda").sin()
    assert "aten::sin" in profile.key_averages().table(sort_by="cuda_time_total")


def test_data_parallel():
    with FakeTensorMode(gpu_count=2):
        module, devices = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).cuda(), []
        module.register_forward_hook(lambda _, args, output: devices.append(output.device))
        output = nn.DataParallel(module)(torch.randn(6, 4))
        output.sum().backward()
        assert devices == [GPU0, GPU1] and (output.shape, output.device) == ((6, 3), GPU0)
        assert module[0].weight.grad.device == GPU0


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_a_default_tensor_type_lasts_as_long_as_the_mode():
    with FakeTensorMode():
        torch.set_default_tensor_type("torch.cuda.FloatTensor")
        assert {each.device for each in (torch.Tensor(3), torch.Tensor([1]), torch.Tensor(), torch.ones(2))} == {GPU0}
        assert torch.FloatTensor(3).is_cpu
        torch.set_default_tensor_type(torch.FloatTensor)
        assert torch.Tensor(3).is_cpu and torch.ones(3).is_cpu
        torch.set_default_tensor_type(torch.cuda.FloatTensor)
    assert type(torch.Tensor(3)) is torch.Tensor and torch.ones(3).is_cpu
