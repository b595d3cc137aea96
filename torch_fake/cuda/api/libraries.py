"""What programs learn of the CUDA build and its libraries: versions, cuDNN, the order of attention backends, NVTX."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_fake._torch.cuda import BUILT_FOR_CUDA
from torch_fake.cuda.machine import current_machine
from torch_fake.cuda.presets import GENERATIONS
from torch_fake.engine import patches
from torch_fake.engine.patches import answers
from torch_fake.rules.common.toolkit import is_empty

_C: Any = torch._C
Original = Callable[..., Any]

# A CPU build poses as a CUDA 13 build. Any cuDNN from 9.15.1 on chooses the kernels that are followed here.
_CUDA_VERSION, _CUDNN_VERSION, _NCCL_VERSION = "13.0", 92000, 2 << 32 | 28 << 16
_ARCHITECTURES = " ".join("sm_{}{}".format(*each.capability) for each in GENERATIONS if each.has_own_binaries)
MATH, FLASH, EFFICIENT, CUDNN, _OVERRIDEABLE = range(5)
_USUAL_ORDER = [FLASH, EFFICIENT, MATH, CUDNN, _OVERRIDEABLE]
_CUDNN_FIRST = [CUDNN, FLASH, EFFICIENT, MATH, _OVERRIDEABLE]
CUDNN_DTYPES = (torch.float16, torch.float32, torch.float64)
RNN_MODES = {"RNN_RELU": 0, "RNN_TANH": 1, "LSTM": 2, "GRU": 3}

_real_attention_order = _C._get_sdp_priority_order
# These modules are wrappers. The functions in them look their globals up in the wrapped module.
_cudnn, _cudnn_rnn = (vars(module).get("m", module) for module in (torch.backends.cudnn, torch.backends.cudnn.rnn))

if not BUILT_FOR_CUDA:
    patches.constant(torch.version, "cuda", _CUDA_VERSION)
    patches.constant(_C, "_has_cuda", True)
    patches.constant(_C, "_has_cudnn", True)
    answers(_C, "_cuda_get_cudnn_benchmark_limit")(lambda: 10)
    answers(_C, "_cuda_set_cudnn_benchmark_limit")(lambda limit: None)  # no algorithm is ever tried
    answers(_C, "_is_flash_attention_available")(lambda: True)
    answers(_C, "_cuda_getCompiledVersion")(lambda: 13000)
    answers(_C, "_cuda_getArchFlags")(lambda: _ARCHITECTURES)
    patches.replaces(_cudnn_rnn, "get_cudnn_mode")(lambda original, mode: RNN_MODES[mode])

if not hasattr(_C, "_nccl_version"):
    answers(_C, "_nccl_version")(lambda: _NCCL_VERSION)
    answers(_C, "_nccl_version_suffix")(bytes)

patches.replaces(_cudnn, "_init")(lambda original: True)


@patches.replaces(_cudnn, "version")
def cudnn_version(original: Original) -> int:
    if not BUILT_FOR_CUDA:
        return _CUDNN_VERSION
    major, minor, patch = _C._cudnn.getCompileVersion()
    return major * 10000 + minor * 100 + patch


def cudnn_accepts(tensor: Tensor) -> bool:
    return _C._get_cudnn_enabled() and tensor.is_cuda and tensor.dtype in CUDNN_DTYPES and not is_empty(tensor)


answers(torch, "cudnn_is_acceptable")(cudnn_accepts)
answers(torch, "_use_cudnn_rnn_flatten_weight")(lambda: True)


@answers(_C, "_get_sdp_priority_order")
def attention_order() -> list[int]:
    machine = current_machine()
    if machine.attention_order is not None:
        return list(machine.attention_order)
    order = _real_attention_order()
    is_deprioritized = os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") == "1"
    prefers_cudnn = machine.preset.generation.prefers_cudnn_attention and not is_deprioritized
    return list(_CUDNN_FIRST) if prefers_cudnn and order == _USUAL_ORDER else order


@answers(_C, "_set_sdp_priority_order")
def set_attention_order(order: list[int]) -> None:
    current_machine().attention_order = list(order)


class _Nvtx(threading.local):
    """No profiler listens, so ranges are only counted."""

    depth = 0

    def push(self, original: Original, msg: str) -> int:
        self.depth += 1
        return self.depth - 1

    def pop(self, original: Original) -> int:
        self.depth, was_open = max(0, self.depth - 1), self.depth > 0
        return self.depth if was_open else -1


_nvtx = _Nvtx()
patches.replaces(torch.cuda.nvtx, "range_push")(_nvtx.push)
patches.replaces(torch.cuda.nvtx, "range_pop")(_nvtx.pop)
patches.replaces(torch.cuda.nvtx, "range_start")(lambda original, msg: 0)
patches.replaces(torch.cuda.nvtx, "range_end", "mark")(lambda original, *args, **kwargs: None)
patches.replaces(torch.cuda.profiler, "start", "stop")(lambda original: None)


@patches.replaces(torch.autograd.profiler.profile, "__init__")
def _profile_the_host_only(original: Original, profile: Any, *args: Any, **options: Any) -> None:
    if options.get("use_device") == "cuda" or options.pop("use_cuda", False):
        warnings.warn("No kernel runs on the virtual GPU, so torch.profiler records only the host.", stacklevel=3)
        options.update(use_device=None, use_cpu=True)
    original(profile, *args, **options)
