"""The virtual machine's answers behind `torch.cuda` and `torch.accelerator`.

They are given at the level of `torch._C` where possible, so that `from torch.cuda import f` before the mode works too.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from torch_fake._torch.cuda import CUDA_DEVICE_TYPE
from torch_fake.cuda.api.properties import DeviceProperties
from torch_fake.cuda.api.streams import gpu_index, make_current, stream_behind, stream_handle
from torch_fake.cuda.listeners import Listener, Stream
from torch_fake.cuda.machine import current_machine
from torch_fake.engine import patches
from torch_fake.engine.diagnostics.errors import UnsupportedFakeTensorException, explain
from torch_fake.engine.parts.devices import BARE_CUDA, CPU
from torch_fake.engine.patches import answers
from torch_fake.engine.unknown_numbers import UnknownNumber
from torch_fake.rules.common.toolkit import NUMBERS

_C = torch._C
Original = Callable[..., Any]
_SENSORS = ("utilization", "memory_usage", "device_memory_used", "temperature", "power_draw", "clock_rate")
_DRIVER_CALLS = (
    "_cuda_init", "_cuda_getCurrentBlasHandle", "_cuda_getCurrentSolverHandle",
    "_cuda_jiterator_compile_and_launch_kernel", "_gds_register_buffer", "_gds_register_handle",
)  # fmt: skip


def device_count() -> int:
    return current_machine().engine.gpu_count


@answers(_C, "_cuda_getDeviceCount", "_accelerator_hooks_device_count")
def start_driver() -> int:
    """`is_available()` starts the driver, which then reads CUDA_VISIBLE_DEVICES for good. `device_count()` does not."""
    current_machine().visibility.is_fixed = True
    return device_count()


@patches.replaces(torch.cuda.random, "_lazy_call")
def _seed_without_starting_the_driver(original: Original, *args: Any, **kwargs: Any) -> None:
    """torch puts off seeding until CUDA is used, so a script may still choose its GPUs afterwards."""
    visibility = current_machine().visibility
    was_fixed = visibility.is_fixed
    original(*args, **kwargs)
    visibility.is_fixed = was_fixed


@patches.replaces(torch.cuda, "device_count", "_device_count_nvml")
def _count_without_asking_the_driver(original: Original) -> int:
    return device_count()


@patches.replaces(torch.cuda, "is_initialized")
@patches.replaces(torch.cuda.memory, "is_initialized")
@patches.replaces(torch.cuda.random, "is_initialized")
def _is_initialized(original: Original) -> bool:
    return device_count() > 0


patches.computed(torch.cuda, "_initialized", lambda: device_count() > 0)


def refuse_driver_call(subject: str, *args: Any, **kwargs: Any) -> None:
    problem = "this call goes straight to the CUDA driver, which the virtual GPU does not have."
    raise UnsupportedFakeTensorException(explain(problem, subject, "Leave it out of a run on fake tensors."))


for _name in _DRIVER_CALLS:
    answers(_C, _name)(functools.partial(refuse_driver_call, f"torch._C.{_name}"))


def _sensor_reading(original: Original, device: Any = None) -> UnknownNumber:
    gpu_index(device)
    return UnknownNumber(int, f"torch.cuda.{original.__name__}, which asks the driver")


patches.replaces(torch.cuda, *_SENSORS)(_sensor_reading)


@patches.replaces(torch.cuda, "_lazy_init")
def _lazy_init(original: Original) -> None:
    """If this returned to C++, that would take real CUDA to be initialised for the rest of the process."""
    if "_lazy_init" not in sys._getframe(2).f_code.co_names:
        refuse_driver_call("torch's C++ code began to initialise CUDA")
    if not start_driver():
        raise RuntimeError("No CUDA GPUs are available")


@answers(_C, "_accelerator_getAccelerator")
def accelerator() -> torch.device | None:
    return BARE_CUDA if device_count() else None


@answers(_C, "_get_accelerator")
def accelerator_or_cpu(check: bool | None = None) -> torch.device:
    return accelerator() or CPU


# torch remembers the next three answers for the rest of the process.
@patches.replaces(torch, "get_device_module")
def _device_module(original: Original, device: Any = None) -> Any:
    return original(accelerator_or_cpu() if device is None else device)


patches.replaces(torch.cuda, "_check_bf16_tensor_supported")(lambda original, device: True)


@patches.replaces(torch.accelerator, "get_device_capability")
def _accelerator_capability(original: Original, device: Any = None) -> dict[str, Any]:
    gpu_index(device)
    return {"supported_dtypes": {*NUMBERS, torch.bool, torch.complex32}}


@answers(_C, "_cuda_getDevice", "_accelerator_getDeviceIndex", "_accelerator_hooks_get_current_device")
def current_device() -> int:
    return current_machine().engine.thread.gpu


@answers(_C, "_cuda_setDevice", "_accelerator_setDeviceIndex", "_accelerator_hooks_set_current_device")
def set_device(index: int) -> None:
    exchange_device(index)


@answers(_C, "_cuda_exchangeDevice", "_accelerator_exchangeDevice", "_accelerator_hooks_exchange_device")
@answers(
    _C, "_cuda_maybeExchangeDevice", "_accelerator_maybeExchangeDevice", "_accelerator_hooks_maybe_exchange_device"
)
@answers(torch.cuda, "_exchange_device", "_maybe_exchange_device")
def exchange_device(index: int) -> int:
    if index < 0:
        return -1
    thread = current_machine().engine.thread
    previous, thread.gpu = thread.gpu, gpu_index(index)
    return previous


def _properties(index: int) -> DeviceProperties:
    machine = current_machine()
    return DeviceProperties(machine.preset, machine.visibility.cards[index])


# A global of torch.cuda that real initialisation defines.
patches.patch(torch.cuda, "_get_device_properties", why="TODO", if_absent="add")(
    lambda original, index: _properties(index)
)


@answers(_C, "_cuda_canDeviceAccessPeer")
def can_access_peer(index: int, peer: int) -> bool:
    return index != peer


@answers(_C, "_cuda_hasPrimaryContext")
def has_context(index: int) -> bool:
    return index == current_device()


def _identity(stream: Stream) -> tuple[int, int, int]:
    return stream.id, stream.device_index, CUDA_DEVICE_TYPE


@answers(_C, "_cuda_getCurrentStream")
def current_stream(index: int) -> tuple[int, int, int]:
    return _identity(current_machine().current_stream(gpu_index(index)))


@answers(_C, "_cuda_getCurrentRawStream")
def current_raw_stream(index: int) -> int:
    return current_stream(index)[0]


@answers(_C, "_cuda_getDefaultStream")
def default_stream(index: int) -> tuple[int, int, int]:
    return _identity(current_machine().default_streams[gpu_index(index)])


@answers(_C, "_cuda_getStreamFromExternal")
def external_stream(pointer: int, index: int) -> tuple[int, int, int]:
    return pointer, gpu_index(index), CUDA_DEVICE_TYPE


@answers(_C, "_accelerator_getStream")
def current_stream_handle(index: int) -> torch.Stream:
    machine = current_machine()
    return stream_handle(machine, machine.current_stream(gpu_index(index)))


@answers(_C, "_cuda_setStream")
def set_stream_by_id(stream_id: int, device_index: int, device_type: int) -> None:
    machine = current_machine()
    make_current(machine, machine.stream_with_id(stream_id, device_index))


@answers(_C, "_accelerator_setStream")
def set_stream(handle: torch.Stream) -> None:
    machine = current_machine()
    make_current(machine, stream_behind(machine, handle))


@answers(_C, "_cuda_synchronize", "_accelerator_synchronizeDevice")
def synchronize(index: int | None = None) -> None:
    current_machine().synchronize_device(gpu_index(index))


@answers(_C, "_cuda_sleep", "_cuda_ipc_collect")
def nothing_to_do(*args: Any) -> None:
    """These change only how long things take, or tidy up after other processes."""


class _SyncDebugger(Listener):
    """`torch.cuda.set_sync_debug_mode`: level 1 warns whenever the host waits for a stream, and level 2 raises."""

    def __init__(self, level: int) -> None:
        self.level = level

    def stream_synchronized(self, stream: Stream, cause: str) -> None:
        if cause == "query":
            return
        message = explain("called a synchronizing CUDA operation", cause)
        if self.level > 1:
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=2)


@answers(_C, "_cuda_get_sync_debug_mode")
def sync_debug_level() -> int:
    return next((each.level for each in current_machine().listeners if isinstance(each, _SyncDebugger)), 0)


@answers(_C, "_cuda_set_sync_debug_mode")
def set_sync_debug_level(level: int) -> None:
    machine = current_machine()
    for listener in machine.listeners:
        if isinstance(listener, _SyncDebugger):
            machine.remove_listener(listener)
    if level:
        machine.add_listener(_SyncDebugger(level))
