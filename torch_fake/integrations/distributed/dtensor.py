"""DeviceMesh and DTensor take the paths of an eager run, and their bookkeeping costs no memory or time."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torch_fake._torch.dispatcher import DisableTorchFunction, real_kernels, thread_switches
from torch_fake.cuda.machine import current_machine
from torch_fake.engine import patches
from torch_fake.engine.parts.contents import Origin
from torch_fake.engine.parts.devices import CPU
from torch_fake.engine.patches import replaces, when_imported
from torch_fake.engine.tensors.creation import known_fake
from torch_fake.engine.tensors.host_reads import require_value
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.mode import FakeTensorMode
from torch_fake.patching.activation import this_thread

_RANKS = Origin("a DeviceMesh")


def _get_ranks(mesh: DeviceMesh) -> Tensor:
    _set_ranks(mesh, vars(mesh)["_rank_map"])  # copying and unpickling write to the dictionary
    ranks, engine = vars(mesh)["_rank_map"], this_thread.engine
    if engine is None or thread_switches()[0] is not engine:  # torch steps out of the mode to slice a mesh
        return ranks
    with real_kernels(), DisableTorchFunction():
        return known_fake(engine, _RANKS, ranks.clone(), CPU)


def _set_ranks(mesh: DeviceMesh, ranks: Tensor) -> None:
    """A mesh keeps real numbers: it outlives the mode in torch's caches, and may have been made before it."""
    if isinstance(ranks, FakeTensor):
        known = require_value(ranks)
        with real_kernels(), DisableTorchFunction():
            ranks = known.clone()
    vars(mesh)["_rank_map"] = ranks


patches.assign(DeviceMesh, "_rank_map", lambda original: property(_get_ranks, _set_ranks))


@replaces(DeviceMesh, "__getstate__")
def _state_with_fake_ranks(original: Callable[..., Any], mesh: DeviceMesh) -> Any:
    return original(mesh) | {"_rank_map": _get_ranks(mesh)}


class _Thread(threading.local):
    makes_a_mesh = False


_thread = _Thread()


@replaces(DeviceMesh, "_setup_world_group_and_device")
def _select_the_local_gpu(original: Callable[..., Any], mesh: DeviceMesh) -> Any:
    """A mesh selects the rank's GPU unless CUDA is initialised, and the virtual GPU always says that it is."""
    _thread.makes_a_mesh = True
    try:
        return original(mesh)
    finally:
        _thread.makes_a_mesh = False


@replaces(torch.cuda, "is_initialized")
def _has_used_a_gpu(original: Callable[[], bool]) -> bool:
    """To a mesh, CUDA is initialised once the program has selected a GPU or allocated on one."""
    mode = this_thread.engine
    if not _thread.makes_a_mesh or not isinstance(mode, FakeTensorMode):
        return original()
    return "gpu" in vars(mode.thread) or bool(mode.memory.allocators)


def _are_we_tracing(original: Callable[[], bool]) -> bool:
    """torch takes any fake mode for a tracer: it then waits for each collective at once, and caches nothing."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # loads sympy

    return (current_machine().engine.shape_env is not None or get_proxy_mode() is not None) and original()


def _run_eagerly(module: ModuleType) -> None:
    if hasattr(module, "_are_we_tracing"):
        replaces(module, "_are_we_tracing")(_are_we_tracing)


when_imported("torch.distributed._functional_collectives")(_run_eagerly)
for _name in "_collective_utils", "_decompositions", "_dispatch", "_redistribute", "_sharding_prop":
    when_imported(f"torch.distributed.tensor.{_name}")(_run_eagerly)

_scratch_modes: weakref.WeakKeyDictionary[Any, FakeTensorMode] = weakref.WeakKeyDictionary()


def _scratch_mode(original: Any, *inputs: Any) -> FakeTensorMode:
    """DTensor tries each op on tensors of the global size. Nobody watches this mode, and its GPUs never fill."""
    machine = current_machine()
    if machine.engine not in _scratch_modes:
        scratch = FakeTensorMode(allow_non_fake_inputs=True, gpu_count=machine.engine.gpu_count)
        scratch.machine.preset = machine.preset
        scratch.machine.remove_listener(scratch.memory)
        _scratch_modes[machine.engine] = scratch
    scratch = _scratch_modes[machine.engine]
    if scratch.shape_env is not machine.engine.shape_env:
        scratch.shape_env = machine.engine.shape_env
    return scratch


@when_imported("torch.distributed.tensor._sharding_prop")
def _propagate_aside(module: ModuleType) -> None:
    replaces(module, "detect_fake_mode")(_scratch_mode)


@when_imported("torch.distributed.tensor._decompositions")
def _decompose_aside(module: ModuleType) -> None:
    @replaces(module.DecompShardingStrategy, "propagate_strategy")
    def propagate_strategy(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _scratch_mode(None):
            return original(*args, **kwargs)


@when_imported("torch.distributed.tensor._random")
def _leave_generators_alone(module: ModuleType) -> None:
    """The tracker makes ranks draw different parts of one sequence, and asks rank 0 for its seed."""
    tracker = module.OffsetBasedRNGTracker
    patches.while_held(
        lambda undo: undo.append(functools.partial(setattr, module, "_rng_tracker", module._rng_tracker))
    )
    replaces(tracker, "__init__")(lambda original, self, mesh, *args, **kwargs: original(self, mesh, False))
    replaces(tracker, "_distribute_region")(lambda original, *args, **kwargs: contextlib.nullcontext())
