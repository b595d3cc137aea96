"""Devices as Python sees them, and the carriers that C++ sees: `cuda:N` travels as `meta:N`."""

import threading
from collections.abc import Callable

import torch
from torch import device as Device

from torch_fake.engine.diagnostics.errors import UnsupportedFakeTensorException, explain

CPU, META, BARE_CUDA = torch.device("cpu"), torch.device("meta"), torch.device("cuda")
MAX_GPUS = 127  # torch stores a device index in one signed byte

GPUS = [torch.device("cuda", index) for index in range(MAX_GPUS)]
_CARRIERS = {gpu: torch.device("meta", index) for index, gpu in enumerate(GPUS)}
_CARRIED = {carrier: gpu for gpu, carrier in _CARRIERS.items()}

_preparations: list[Callable[[], object]] = []
_preparing = threading.RLock()


def before_first_gpu_tensor(prepare: Callable[[], object]) -> None:
    """Put off set-up that programs which stay on the CPU should not pay for."""
    _preparations.append(prepare)


def _prepare_for_gpus() -> None:
    with _preparing:
        while _preparations:
            _preparations[0]()  # stays listed meanwhile, so that other threads wait for it
            del _preparations[0]


def to_carrier(device: torch.device) -> torch.device:
    carrier = _CARRIERS.get(device)
    if carrier is None:
        return device
    if _preparations:
        _prepare_for_gpus()
    return carrier


def as_device(device: str | int | Device) -> Device:
    """An integer means that GPU."""
    return Device("cuda", device) if isinstance(device, int) else Device(device)


def from_carrier(device: torch.device) -> torch.device:
    return _CARRIED.get(device, device)


def resolve(device: torch.device, current_gpu: int, gpu_count: int) -> torch.device:
    """The device on which a tensor lands when the program asks for `device`."""
    device = from_carrier(device)
    if device.type in ("cpu", "meta"):
        return CPU if device.type == "cpu" else META
    if device.type != "cuda":
        problem = f"fake tensors cannot live on {device.type} devices."
        raise UnsupportedFakeTensorException(explain(problem, f"device {device}", "Use cpu, cuda or meta."))
    index = current_gpu if device.index is None else device.index
    if index >= gpu_count:
        raise torch.AcceleratorError(
            f"CUDA error: invalid device ordinal: {device} on a virtual machine with {gpu_count} GPU(s). "
            "Add more with gpu_count= or --gpus."
        )
    return GPUS[index]
