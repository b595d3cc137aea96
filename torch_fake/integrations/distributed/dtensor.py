"""DeviceMesh and DTensor take the paths of an eager run, and their bookkeeping costs no memory or time."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torch_fake._torch.dispatcher import DisableTorchFunction, real_kernels, thread_switches
from torch_fake.cuda.machine import current_machine
from torch_fake.engine.parts.contents import Origin
from torch_fake.engine.parts.devices import CPU
from torch_fake.engine.tensors.creation import known_fake
from torch_fake.engine.tensors.host_reads import require_value
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.mode import FakeTensorMode
from torch_fake.patching import patch, ways
from torch_fake.patching.activation import this_thread
from torch_fake.patching.interrupts import Undo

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


@patch(DeviceMesh, "_rank_map", way=ways.value, if_absent="add", why="a mesh's ranks must stay known after its mode")
def _ranks_property(original: Any) -> property:
    """torch has only an attribute of the instances."""
    return property(_get_ranks, _set_ranks)


@patch(DeviceMesh, "__getstate__", why="a copy of a mesh would hold a real tensor")
def _state_with_fake_ranks(original: Callable[..., Any], mesh: DeviceMesh) -> Any:
    return original(mesh) | {"_rank_map": _get_ranks(mesh)}


def _are_we_tracing(original: Callable[[], bool]) -> bool:
    """Under a tracer torch waits for each collective at once, and caches nothing."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # loads sympy

    return (current_machine().engine.shape_env is not None or get_proxy_mode() is not None) and original()


_TENSOR = "torch.distributed.tensor"
_USERS = "_collective_utils", "_decompositions", "_dispatch", "_redistribute", "_sharding_prop"
for _module in "torch.distributed._functional_collectives", *(f"{_TENSOR}.{name}" for name in _USERS):
    patch(_module, "_are_we_tracing", why="torch takes any fake mode for a tracer")(_are_we_tracing)

_PROPAGATES = "sharding propagation tries ops at their global size, which must cost no memory or time"
_scratch_modes: weakref.WeakKeyDictionary[Any, FakeTensorMode] = weakref.WeakKeyDictionary()


@patch(f"{_TENSOR}._sharding_prop", "detect_fake_mode", why=_PROPAGATES)
def _scratch_mode(original: Any, *inputs: Any) -> FakeTensorMode:
    """This mode has no observers, and its GPUs never fill."""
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


@patch(f"{_TENSOR}._decompositions:DecompShardingStrategy", "propagate_strategy", why=_PROPAGATES)
def _propagate_in_scratch_mode(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _scratch_mode(None):
        return original(*args, **kwargs)


_RANDOM = f"{_TENSOR}._random"
_TRACKER = f"{_RANDOM}:OffsetBasedRNGTracker"


@patch(_RANDOM, "_rng_tracker", way=ways.custom, why="a tracker of the virtual GPU must not outlive the last mode")
def _restore_tracker_on_exit(undo: list[Undo]) -> None:
    module = sys.modules[_RANDOM]
    undo.append(functools.partial(setattr, module, "_rng_tracker", module._rng_tracker))


@patch(_TRACKER, "__init__", why="it would ask rank 0 for its seed")
def _keep_own_seed(original: Callable[..., None], tracker: Any, mesh: DeviceMesh, *args: Any, **kwargs: Any) -> None:
    original(tracker, mesh, False)


@patch(_TRACKER, "_distribute_region", why="it rewrites the generator's state around each random op")
def _leave_generators_alone(original: Any, *args: Any, **kwargs: Any) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()
