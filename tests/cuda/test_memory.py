import gc
import pickle
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import cuda, nn
from torch.cuda import _memory_viz, max_memory_allocated, mem_get_info, memory_allocated

from torch_fake import FakeTensorMode
from torch_fake.cuda.allocator import AllocatorConfig, CachingAllocator

MIB, GIB = 2**20, 2**30
WORKSPACE = 8_519_680


def gpu_bytes(count, device="cuda"):
    return torch.empty(count, dtype=torch.uint8, device=device)


def test_a_storage_is_held_until_its_last_alias_dies(mode):
    tensor = torch.zeros(1000, device="cuda")
    view = tensor[10:].view(99, 10).t()
    tensor.add_(1)
    assert (memory_allocated(), cuda.memory_reserved()) == (4096, 2 * MIB)
    del tensor
    assert memory_allocated() == 4096
    del view
    assert (memory_allocated(), max_memory_allocated()) == (0, 4096)
    cuda.reset_peak_memory_stats()
    cuda.empty_cache()
    assert (max_memory_allocated(), cuda.memory_reserved()) == (0, 0)


def test_host_meta_and_empty_tensors_take_no_gpu_memory(mode):
    held = torch.ones(100), torch.ones(100, device="meta"), torch.ones(0, device="cuda")
    assert memory_allocated() == 0 and all(tensor._contents.allocation is None for tensor in held)


def test_devices_and_modes_are_separate(mode):
    held = gpu_bytes(512, "cuda:1"), gpu_bytes(2048, "cuda:1").to("cuda:2")
    assert [memory_allocated(index) for index in range(3)] == [0, 512, 2048] and held
    with FakeTensorMode():
        assert memory_allocated(1) == 0


def test_a_tensor_in_a_cycle_is_freed_by_the_collector(mode):
    tensor = gpu_bytes(512)
    tensor.itself = tensor
    del tensor
    gc.collect()
    assert memory_allocated() == 0


@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 1, 700, MIB, MIB + 1, 3 * MIB, 11 * MIB]))))
def test_ops_make_the_requests_that_a_direct_replay_does(program):
    allocator, blocks, tensors = CachingAllocator(config=AllocatorConfig()), {}, {}
    with FakeTensorMode():
        for slot, nbytes in program:
            tensors[slot] = gpu_bytes(nbytes) + 1
            operand, result = allocator.malloc(nbytes), allocator.malloc(nbytes)
            allocator.free(operand)
            if slot in blocks:
                allocator.free(blocks[slot])
            blocks[slot] = result
        assert cuda.memory_stats_as_nested_dict() == allocator.memory_stats()


def test_the_same_calls_take_the_same_memory_with_the_cache_off():
    def peak(**options):
        with FakeTensorMode(**options):
            model = nn.Sequential(nn.Linear(300, 300), nn.GELU(), nn.LayerNorm(300)).cuda()
            for _ in range(2):
                model(torch.randn(4000, 300, device="cuda")).softmax(-1).sum().backward()
            return cuda.memory_stats()

    assert peak() == peak(cache_enabled=False)


def test_every_way_of_asking_agrees():
    with FakeTensorMode(gpu="h100") as mode:
        held = gpu_bytes(30 * MIB)
        total = cuda.get_device_properties(0).total_memory
        assert torch.accelerator.memory_allocated() == cuda.memory_stats()["allocated_bytes.all.current"] == held.nbytes
        assert mem_get_info() == torch.accelerator.get_memory_info()
        assert mem_get_info() == (total - mode.memory.context_bytes - held.nbytes, total)
        assert "30720 KiB" in cuda.memory_summary()
        assert cuda.get_allocator_backend() == "native"
        address = cuda.caching_allocator_alloc(100, device=1)
        assert memory_allocated(1) == 512
        cuda.caching_allocator_delete(address)
        assert memory_allocated(1) == 0


def test_resizing_a_storage_as_fsdp_does(mode):
    tensor = gpu_bytes(30 * MIB)
    tensor.untyped_storage().resize_(0)
    assert memory_allocated() == 0
    tensor.untyped_storage().resize_(30 * MIB)
    tensor.resize_(40 * MIB)
    assert (memory_allocated(), max_memory_allocated()) == (40 * MIB, 70 * MIB)


def test_an_out_argument_grows(mode):
    source, out = gpu_bytes(1024), gpu_bytes(0)
    torch.add(source, 1, out=out)
    assert memory_allocated() == 2048


@pytest.mark.parametrize("wait", ["device", "stream", "event", "earlier event", None])
def test_a_recorded_block_is_reused_only_after_a_wait(mode, wait):
    side, tensor = cuda.Stream(), gpu_bytes(30 * MIB)
    earlier = side.record_event()
    tensor.record_stream(side)
    del tensor
    waits = {"device": cuda, "stream": side, "event": side.record_event(), "earlier event": earlier}
    if wait:
        waits[wait].synchronize()
    gpu_bytes(30 * MIB)
    assert cuda.memory_reserved() == (60 if wait in (None, "earlier event") else 30) * MIB


def test_streams_have_their_own_pools(mode):
    gpu_bytes(30 * MIB)
    with cuda.stream(cuda.Stream()):
        tensor = gpu_bytes(30 * MIB)
        assert tensor._contents.allocation.stream == cuda.current_stream().stream_id != 0
    assert cuda.memory_reserved() == 60 * MIB


def test_each_thread_and_stream_keeps_a_cublas_workspace(mode):
    matrix = torch.ones(2, 2, device="cuda", requires_grad=True)

    def workspaces():
        return memory_allocated() // WORKSPACE

    def multiply():
        with mode:
            matrix @ matrix

    multiply()
    multiply()
    assert workspaces() == 1
    (matrix @ matrix).sum().backward()
    assert workspaces() == 2
    with cuda.stream(cuda.Stream()):
        multiply()
    thread = threading.Thread(target=multiply)
    thread.start()
    thread.join()
    assert workspaces() == 4
    torch._C._cuda_clearCublasWorkspaces()
    assert workspaces() == 0


@pytest.mark.parametrize(
    ("gpu", "environment", "held"),
    [
        ("h100", {}, 32 * MIB),
        ("h100", {"CUBLAS_WORKSPACE_CONFIG": ":16:8"}, 128 * 1024),
        ("a100", {"TORCH_CUBLASLT_UNIFIED_WORKSPACE": "0"}, MIB),
        ("a100", {"TORCH_CUBLAS_WORKSPACE_CACHE": "0"}, 0),
    ],
)
def test_workspace_settings(monkeypatch, gpu, environment, held):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with FakeTensorMode(gpu=gpu):
        nn.Linear(4, 4, device="cuda")(torch.ones(4, 4, device="cuda"))
        assert memory_allocated() == held


def test_a_chosen_workspace_size_applies_to_the_next_product(mode):
    matrix = torch.ones(2, 2, device="cuda")
    matrix @ matrix
    assert torch.backends.cuda.cublas_workspace_size(30 * MIB) == 30 * MIB
    matrix @ matrix
    assert memory_allocated() == 30 * MIB + 512


def test_settings_are_read_when_the_gpu_is_first_used(mode, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    gpu_bytes(30 * MIB)
    gpu_bytes(50 * MIB)
    assert cuda.memory_reserved() == 60 * MIB  # three pages; ordinary segments would take 80


def test_a_full_gpu_raises_and_stays_usable():
    with FakeTensorMode(gpu="t4"):
        held = gpu_bytes(10 * GIB)
        for _ in range(2):  # the second failure may come from a cached plan
            with pytest.raises(torch.OutOfMemoryError, match=r"(?s)CUDA out of memory.*test_memory.py.*aten.clone"):
                held.clone()
            small = held[:100].clone()
        with pytest.raises(torch.OutOfMemoryError) as kept:
            held[:GIB].sort()  # its values fit, and its indices do not
        with pytest.raises(torch.OutOfMemoryError):
            small.resize_(10 * GIB)
        assert (small.shape, small.untyped_storage().nbytes()) == ((100,), 100)
        assert memory_allocated() == 10 * GIB + 512 and kept
        del held, kept
        assert gpu_bytes(14 * GIB).is_cuda


def test_an_error_from_a_cached_plan_names_the_call():
    with FakeTensorMode(gpu="t4"):
        held = [gpu_bytes(4 * GIB)]
        with pytest.raises(torch.OutOfMemoryError, match=r"aten\.neg\.default\(uint8"):
            held.extend(-held[0] for _ in range(4))
        assert len(held) == 3


def test_with_no_gpu_named_memory_is_unlimited(mode):
    assert gpu_bytes(2**42).is_cuda and max_memory_allocated() == 2**42


def test_the_memory_fraction_is_a_limit():
    with FakeTensorMode(gpu="t4"):
        cuda.set_per_process_memory_fraction(0.5)
        assert cuda.get_per_process_memory_fraction() == 0.5
        with pytest.raises(torch.OutOfMemoryError, match="allowed"):
            gpu_bytes(8 * GIB)


def test_the_snapshot_opens_in_torchs_viewer(mode, tmp_path):
    cuda.memory._record_memory_history()
    held = gpu_bytes(3 * MIB)
    gpu_bytes(512)
    cuda.memory._dump_snapshot(tmp_path / "snapshot")
    snapshot = pickle.loads((tmp_path / "snapshot").read_bytes())
    events = [event for event in snapshot["device_traces"][0] if event["action"] in ("alloc", "free_completed")]
    assert [event["size"] for event in events] == [held.nbytes, 512, 512]
    assert events[0]["frames"][0]["name"] == "gpu_bytes"
    assert cuda.memory._allocation_traceback(held.data_ptr()) == events[0]["frames"]
    assert "total_allocated: 3.0MiB" in _memory_viz.segsum(snapshot)
    assert "3.0MiB" in _memory_viz.trace(snapshot) and "<html>" in _memory_viz.trace_plot(snapshot)


def test_pinned_memory_is_rounded_and_cached(mode):
    for _ in range(2):
        held = torch.empty(3000, dtype=torch.uint8).pin_memory()
        assert cuda.host_memory_stats()["active_bytes.current"] == 4096 and held.is_pinned()
        del held
    stats = cuda.host_memory_stats()
    assert (stats["num_host_alloc"], stats["active_bytes.current"], stats["allocated_bytes.current"]) == (1, 0, 4096)
    torch.accelerator.empty_host_cache()
    assert cuda.host_memory_stats()["allocated_bytes.current"] == 0


def test_symbolic_sizes_count_as_in_their_example_and_add_no_guard(mode):
    rows = torch.ones(mode.symint("rows", 1000), 128, device="cuda")
    before = len(mode.guards())
    assert memory_allocated() == 512_000
    rows.sum(0)
    assert len(mode.guards()) == before


def test_a_graph_keeps_the_memory_of_its_temporaries():
    with FakeTensorMode(gpu="t4"):
        first, second = cuda.CUDAGraph(), cuda.CUDAGraph()
        with cuda.graph(first):
            gpu_bytes(10 * GIB)
        with cuda.graph(second, pool=first.pool()):
            gpu_bytes(10 * GIB)
        assert (memory_allocated(), cuda.memory_reserved()) == (0, 10 * GIB)
        assert [segment["segment_pool_id"] for segment in cuda.memory_snapshot()] == [first.pool()]
        del first
        with pytest.raises(torch.OutOfMemoryError):
            gpu_bytes(10 * GIB)
        second.reset()
        assert gpu_bytes(10 * GIB).is_cuda


def test_the_cache_is_not_released_during_capture():
    with FakeTensorMode(gpu="t4"), cuda.graph(cuda.CUDAGraph()):
        gpu_bytes(6 * GIB)
        with pytest.raises(torch.OutOfMemoryError):
            gpu_bytes(10 * GIB)


def test_graphs_that_are_gone_leave_no_pools(mode):
    for _ in range(5):
        with cuda.graph(cuda.CUDAGraph()):
            gpu_bytes(512)
    cuda.empty_cache()
    assert cuda.memory_reserved() == 0 and not mode.memory.allocator(0)._memory.pools


def test_options_apply_to_a_gpu_that_is_already_in_use():
    with FakeTensorMode(gpu="t4") as mode:
        gpu_bytes(512)
        mode.memory.raise_when_full, mode.memory.context_bytes = False, GIB
        free, total = mem_get_info()
        assert total - free == GIB + 2 * MIB and gpu_bytes(20 * GIB).is_cuda


def test_the_last_setting_wins_on_a_gpu_that_is_used_later(mode):
    for value in True, False, True:
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{value}")
    assert mode.memory.allocator(1).config.expandable_segments


def test_unlimited_memory_outgrows_64_bit_addresses(mode):
    held = [gpu_bytes(2**59) for _ in range(40)] + [gpu_bytes(512) for _ in range(3)]
    assert memory_allocated() == sum(tensor.nbytes for tensor in held)
