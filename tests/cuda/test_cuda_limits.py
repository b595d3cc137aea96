"""What docs/cuda.md and docs/memory.md rule out is refused at once, and no call on the virtual GPU ends the process."""

import contextlib
import warnings

import pytest
import torch
from capped import within_caps
from torch import cuda

from torch_fake import FakeTensorMode, UnsupportedFakeTensorException
from torch_fake.cuda.allocator.deferred import LAUNCH_QUEUE_DEPTH


class OwnGraph(cuda.CUDAGraph):
    pass


def wait_during_capture():
    with cuda.graph(cuda.CUDAGraph()):
        torch.ones(1 << 34, device="cuda").cpu()


def gpu_bytes(count):
    return torch.empty(count, dtype=torch.uint8, device="cuda")


REFUSED = {
    "a handle": (cuda.current_blas_handle, UnsupportedFakeTensorException, "driver"),
    "the runtime": (lambda: cuda.cudart().cudaHostRegister(0, 8, 0), UnsupportedFakeTensorException, "HostRegister"),
    "direct storage": (
        lambda: cuda.gds.gds_register_buffer(gpu_bytes(8).untyped_storage()), UnsupportedFakeTensorException, "driver"
    ),
    "a pool": (cuda.MemPool, UnsupportedFakeTensorException, "MemPool"),
    "another allocator": (lambda: cuda.caching_allocator_enable(False), UnsupportedFakeTensorException, "allocator"),
    "a subclass of a graph": (OwnGraph, UnsupportedFakeTensorException, "subclass"),
    "waiting in a graph": (wait_during_capture, torch.AcceleratorError, "capturing"),
    "a missing GPU": (lambda: torch.ones(1 << 40, device="cuda:8"), torch.AcceleratorError, "gpu_count="),
    "a full GPU": (lambda: gpu_bytes(1 << 50), torch.OutOfMemoryError, "Tried to allocate 1048576.00 GiB"),
    "an exabyte": (lambda: gpu_bytes(1 << 60), torch.OutOfMemoryError, "more than 1EB"),
}  # fmt: skip


@pytest.mark.parametrize("name", REFUSED)
def test_refusal(name):
    call, error, message = REFUSED[name]

    def program():
        with FakeTensorMode(gpu="h100"), pytest.raises(error, match=message):
            call()

    within_caps(program)


def test_a_list_as_a_wrappers_index_is_right_or_refused():
    from torch.testing._internal.two_tensor import TwoTensor

    def program():
        with FakeTensorMode():
            pair = TwoTensor(*[torch.ones(1 << 32, device="cuda") for _ in range(2)])
            try:
                picked = pair[[0, 1]]
            except RuntimeError as error:
                assert "same device" in str(error)
                picked = pair[torch.tensor([0, 1])]
            assert (picked.shape, picked.device) == ((2,), torch.device("cuda:0"))

    within_caps(program)


def test_blocks_that_nobody_waits_for_level_off():
    def program():
        with FakeTensorMode():
            side = cuda.Stream()
            for _ in range(2 * LAUNCH_QUEUE_DEPTH):
                gpu_bytes(1 << 30).record_stream(side)
            assert cuda.memory_reserved() <= (LAUNCH_QUEUE_DEPTH + 1) << 30

    within_caps(program)


OWNERS = {
    "tensor": lambda x: x,
    "storage": lambda x: x.untyped_storage(),
    "stream": lambda x: cuda.Stream(),
    "event": lambda x: cuda.Event(),
    "torch.cuda": lambda x: cuda,
    "torch.accelerator": lambda x: torch.accelerator,
    "dlpack": lambda x: torch.utils.dlpack,
}


def fresh_arguments(name):
    x = torch.randn(2, 2, device="cuda")
    return OWNERS[name](x), x


@pytest.mark.parametrize("name", OWNERS)
def test_no_public_call_ends_the_process(name, monkeypatch, tmp_path):
    def call_all():
        warnings.simplefilter("ignore")
        with FakeTensorMode() as mode:
            methods = [each for each in dir(OWNERS[name](gpu_bytes(1))) if not each.startswith("_")]
            cases = [(method, count) for method in methods for count in range(3)]
            inside, after = ([(*case, *fresh_arguments(name)) for case in cases] for _ in range(2))
        assert cases
        for context, calls in (mode, inside), (contextlib.nullcontext(), after):
            with context:
                for method, count, owner, x in calls:
                    with contextlib.suppress(Exception):
                        getattr(owner, method)(*[(), (0,), (x,)][count])

    monkeypatch.chdir(tmp_path)
    within_caps(call_all, mebibytes=2048, cpu_seconds=60)
