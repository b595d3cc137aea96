"""The memory functions of `torch.cuda` and `torch.accelerator`, answered from the allocator model."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

from torch_fake.cuda.allocator import AllocatorConfig, CachingAllocator, memory_snapshot
from torch_fake.cuda.api.bindings import binding
from torch_fake.cuda.api.runtime import refuse_driver_call
from torch_fake.cuda.api.streams import gpu_index
from torch_fake.engine.diagnostics.errors import UnsupportedFakeTensorException, explain
from torch_fake.patching import patch, ways
from torch_fake.patching.activation import this_thread

if TYPE_CHECKING:
    from torch_fake.cuda.memory.model import Memory

Stack = tuple[tuple[str, int, str], ...]  # file, line and function, innermost first
_modelled = functools.partial(binding, why="the allocator model answers for the real allocator")


def _memory() -> Memory:
    mode: Any = this_thread.engine
    return mode.memory


def _allocator(index: int | None = None) -> CachingAllocator:
    return _memory().allocator(gpu_index(index))


@_modelled("_accelerator_isAllocatorInitialized")
def is_initialized() -> bool:
    return _memory().machine.engine.gpu_count > 0


@_modelled("_cuda_memoryStats", "_accelerator_getDeviceStats")
def memory_stats(index: int) -> dict[str, Any]:
    return _allocator(index).memory_stats()


@_modelled("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")
def reset_peak_stats(index: int) -> None:
    _allocator(index).reset_peak_stats()


@_modelled("_cuda_resetAccumulatedMemoryStats", "_accelerator_resetAccumulatedStats")
def reset_accumulated_stats(index: int) -> None:
    _allocator(index).reset_accumulated_stats()


@_modelled("_cuda_emptyCache", "_accelerator_emptyCache")
def empty_cache() -> None:
    for allocator in list(_memory().allocators.values()):
        allocator.empty_cache()


@_modelled("_accelerator_getMemoryInfo")
def memory_info(index: int) -> tuple[int, int]:
    return _allocator(index).mem_get_info(_memory().machine.preset.total_memory)


class _Runtime:
    """`torch.cuda.cudart()`. No profiler listens, so starting and stopping one succeed."""

    cudaMemGetInfo = staticmethod(memory_info)
    cudaProfilerStart = cudaProfilerStop = staticmethod(lambda: 0)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("cuda"):
            raise AttributeError(name)
        return functools.partial(refuse_driver_call, f"torch.cuda.cudart().{name}")


patch("torch.cuda", "cudart", why="it would load the CUDA runtime")(lambda original: _Runtime())


@_modelled("_cuda_setMemoryFraction")
def set_memory_fraction(fraction: float, index: int) -> None:
    _allocator(index).set_memory_fraction(fraction)


@_modelled("_cuda_getMemoryFraction")
def memory_fraction(index: int) -> float:
    return _allocator(index).config.per_process_memory_fraction


@_modelled("_accelerator_setAllocatorSettings")
def configure(settings: str) -> None:
    AllocatorConfig().updated(settings)  # refuse bad settings now, even if no allocator exists yet
    _memory().apply_to_all(settings, lambda allocator: allocator.configure(settings))


@_modelled("_accelerator_getAllocatorSettings")
def settings() -> str:
    return _allocator().config.text


@_modelled("_cuda_getAllocatorBackend")
def backend() -> str:
    return _allocator().config.backend


@_modelled("_cuda_cudaCachingAllocator_raw_alloc")
def raw_alloc(nbytes: int, stream: int) -> int:
    allocator = _allocator()
    block = allocator.malloc(nbytes, stream)
    address = block.address and block.address + (gpu_index() << 48)  # each device's addresses start at the same one
    _memory().raw_blocks[address] = allocator, block
    return address


@_modelled("_cuda_cudaCachingAllocator_raw_delete")
def raw_delete(address: int) -> None:
    if address not in _memory().raw_blocks:
        raise RuntimeError(f"invalid device pointer: {address:#x}")
    allocator, block = _memory().raw_blocks.pop(address)
    allocator.free(block)


@_modelled("_cuda_cudaCachingAllocator_is_enabled")
def is_caching() -> bool:
    return True


@_modelled("_cuda_cudaCachingAllocator_enable")
def enable_caching(enabled: bool) -> None:
    if not enabled:
        _refuse("the virtual GPU cannot switch its caching allocator off.")


@_modelled("_cuda_changeCurrentAllocator", "_cuda_customAllocator")
def change_allocator(*args: Any) -> None:
    _refuse("the virtual GPU has only PyTorch's own allocator.")


@patch("torch.cuda:MemPool", "__new__", why="it would use the real allocator", way=ways.constructor)
def _new_pool(*args: Any, **kwargs: Any) -> None:
    _refuse("the virtual GPU has no torch.cuda.MemPool.")


_modelled("_cuda_hostMemoryStats")(lambda: _memory().pinned.statistics())
_modelled("_cuda_resetPeakHostMemoryStats")(lambda: _memory().pinned.reset_peaks())
_modelled("_cuda_resetAccumulatedHostMemoryStats")(lambda: _memory().pinned.reset_accumulated())
_modelled("_accelerator_emptyHostCache", "_host_emptyCache")(lambda: _memory().pinned.empty_cache())


def _refuse(problem: str) -> None:
    raise UnsupportedFakeTensorException(explain(problem, "torch.cuda.memory", "Leave this call out of a fake run."))


@_modelled("_cuda_clearCublasWorkspaces")
def clear_workspaces() -> None:
    _memory().workspaces.clear()


@_modelled("_cuda_getCublasWorkspaceSize")
def workspace_size() -> int:
    return _memory().workspaces.size


@_modelled("_cuda_getCublasLtWorkspaceSize")
def lt_workspace_size() -> int:
    return _memory().workspaces.lt_size


@_modelled("_cuda_setCublasWorkspaceSize", "_cuda_resetCublasWorkspaceSize")
def set_workspace_size(nbytes: int | None = None) -> None:
    _memory().workspaces.choose_size(nbytes)


@_modelled("_cuda_setCublasLtWorkspaceSize", "_cuda_resetCublasLtWorkspaceSize")
def set_lt_workspace_size(nbytes: int | None = None) -> None:
    _memory().workspaces.choose_lt_size(nbytes)


def _stack() -> Stack:
    frame: Any = sys._getframe(1)
    frames = []
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("torch_fake."):
            frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return tuple(frames)


def _frames(stack: Stack) -> list[dict[str, Any]]:
    return [{"filename": file, "line": line, "name": name} for file, line, name in stack]


def _record(max_entries: int | None, with_stacks: bool, clear: bool) -> None:
    def apply(allocator: CachingAllocator) -> None:
        allocator.find_context = _stack if with_stacks else None
        if clear:
            allocator.record_history(None)
        allocator.record_history(max_entries)

    _memory().apply_to_all(_record, apply)


@_modelled("_cuda_record_memory_history")
def record_history(
    enabled: str | None, context: str | None, stacks: str, max_entries: int, clear: bool = False, *others: Any
) -> None:
    if enabled not in (None, "state", "all"):
        raise RuntimeError("expected enabled to be 'state', 'all', or None")
    _record(max_entries if enabled == "all" else None, bool(enabled and context), clear)


@_modelled("_cuda_record_memory_history_legacy")
def record_history_legacy(enabled: bool, with_stacks: bool, max_entries: int, *others: Any) -> None:
    _record(max_entries if enabled else None, enabled and with_stacks, clear=False)


@_modelled("_cuda_memorySnapshot")
def snapshot(pool: object = None) -> dict[str, Any]:
    return memory_snapshot(list(_memory().allocators.values()), _frames)


@_modelled("_cuda_allocationTraceback")
def allocation_traceback(address: int) -> list[dict[str, Any]] | None:
    blocks = (block for allocator in _memory().allocators.values() for block in allocator.allocated_blocks())
    stack = next((block.context for block in blocks if getattr(block(), "address", None) == address), None)
    return stack and _frames(stack)
