"""Ways of making tensors that settle on a device in C++, before anything is dispatched."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_fake._torch.cuda import BUILT_FOR_CUDA, default_device, remember_factories
from torch_fake.cuda.machine import current_machine
from torch_fake.engine.parts.devices import BARE_CUDA, CPU, GPUS, META, as_device, from_carrier, to_carrier
from torch_fake.engine.tensors.list_elements import with_first_element_wrapped
from torch_fake.engine.unknown_numbers import literal_of
from torch_fake.patching import patch, ways
from torch_fake.patching.activation import this_thread
from torch_fake.rules.workarounds.raw_memory import from_unknown_elements

Original = Callable[..., Any]
_Device = torch.device

_SPARSE = [f"sparse_{layout}_tensor" for layout in ("coo", "compressed", "csr", "csc", "bsr", "bsc")]
_SETS_DEVICE_IN_CPP = "C++ settles on the device before anything is dispatched"
_FACTORIES = (
    "empty", "empty_strided", "empty_permuted", "zeros", "ones", "full", "eye", "arange", "range", "linspace",
    "logspace", "rand", "randn", "randint", "randperm", "normal", "scalar_tensor", "tril_indices", "triu_indices",
    "bartlett_window", "blackman_window", "hamming_window", "hann_window", "kaiser_window", "empty_like", "zeros_like",
    "ones_like", "full_like", "rand_like", "randn_like", "randint_like",
)  # fmt: skip
_FACTORY_METHODS = ("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full")


def _reading_lists(original: Original, /, *args: Any, **options: Any) -> Tensor:
    named = {name: with_first_element_wrapped(value) for name, value in options.items()}
    return original(*map(with_first_element_wrapped, args), **named)


@patch("torch", "tensor", "as_tensor", "asarray", why=_SETS_DEVICE_IN_CPP, way=ways.torch_function)
def _from_data(original: Original, /, *args: Any, **options: Any) -> Tensor:
    """C++ takes a bare "cuda" for GPU 0, pins through the driver, and makes meta tensors with no dispatch."""
    gpu, device = current_machine().engine.thread.gpu, options.get("device")
    device = default_device() if device is None and gpu else device
    if device is not None:
        device = as_device(device)
        options["device"] = GPUS[gpu] if device == BARE_CUDA else device
    pinned = options.pop("pin_memory", False)
    is_symbol = len(args) == 1 and isinstance(args[0], (torch.SymInt, torch.SymFloat))
    if is_symbol and options.keys() <= {"dtype", "device", "requires_grad"}:
        return torch.full((), args[0], **options)  # C++ would turn the symbol into a number
    build = functools.partial(literal_of, functools.partial(_reading_lists, original))
    tensor = from_unknown_elements(build, *args, **options)
    if type(tensor) is Tensor and tensor.is_meta and not any(tensor is each for each in args):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=META, requires_grad=tensor.requires_grad)
    return tensor.detach().pin_memory().requires_grad_(tensor.requires_grad) if pinned else tensor


@patch("torch:Tensor", "new_tensor", why=_SETS_DEVICE_IN_CPP, way=ways.method)
def _new_tensor(original: Original, tensor: Tensor, /, *args: Any, **options: Any) -> Tensor:
    """C++ would take the device from the dispatch key, which has no index."""
    if options.get("device") is None:
        options["device"] = tensor.device
    return _from_data(lambda *data, **given: original(tensor, *data, **given), *args, **options)


remember_factories()


@patch("torch", *_SPARSE, why="C++ would switch to the device through the driver")
def _sparse(original: Original, /, *args: Any, device: Any = None, **options: Any) -> Tensor:
    device = default_device() if device is None else as_device(device)
    args = tuple(map(with_first_element_wrapped, args))
    if device is None or device.type != "cuda":
        return original(*args, device=device, **options)
    requires_grad = options.pop("requires_grad", False)
    source = next((each.device for each in reversed(args) if isinstance(each, Tensor)), CPU)
    tensor = original(*args, device=to_carrier(source), **options).to(device)
    return tensor.requires_grad_() if requires_grad else tensor


@patch("torch:UntypedStorage", "__new__", why="C++ would allocate on a real GPU", way=ways.value)
def _with_gpu_storages(original: Original) -> Any:
    def new(cls: type, *args: Any, **options: Any) -> Any:
        device = options.get("device")
        if this_thread.engine is None or device is None or as_device(device).type != "cuda":
            return original(cls, *args, **options)
        make = torch.empty if not args or isinstance(args[0], int) else torch.tensor
        return make(args[0] if args else 0, dtype=torch.uint8, device=device).untyped_storage()

    return staticmethod(new)


def _with_integer_device(original: Original, /, *args: Any, **options: Any) -> Any:
    if options and type(options.get("device")) is int:
        options["device"] = as_device(options["device"])
    return original(*args, **options)


def _with_integer_first(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (as_device(args[0]), *args[1:]) if args and type(args[0]) is int else args


def _move(original: Original, tensor: Tensor, /, *args: Any, **options: Any) -> Any:
    if not options and args and type(args[0]) is not int:
        return original(tensor, *args)
    return _with_integer_device(original, tensor, *_with_integer_first(args), **options)


@patch("torch._C:_nn", "_parse_to", why="Module.to would see the carrier's device")
def _parse_to(original: Original, /, *args: Any, **options: Any) -> Any:
    device, *rest = _with_integer_device(original, *_with_integer_first(args), **options)
    return device and from_carrier(device), *rest


def _new_device(*args: Any, **options: Any) -> torch.device:
    return _with_integer_device(_Device, *_with_integer_first(args), **options)


if not BUILT_FOR_CUDA:
    _integer_means_gpu = functools.partial(patch, why="a CPU build refuses an integer as a device")
    _integer_means_gpu("torch", "device", way=ways.torch_class)(_new_device)
    _integer_means_gpu("torch.fft", "fftfreq", "rfftfreq")(_with_integer_device)
    _integer_means_gpu("torch", *_FACTORIES, way=ways.torch_factory)(_with_integer_device)
    _integer_means_gpu("torch:Tensor", *_FACTORY_METHODS, way=ways.method)(_with_integer_device)
    _integer_means_gpu("torch:Tensor", "to", "cuda", way=ways.method)(_move)
