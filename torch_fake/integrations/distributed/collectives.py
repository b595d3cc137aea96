"""Collectives and point-to-point calls. What another rank would send is unknown."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.distributed as dist

from torch_fake._torch.classes import finished_work
from torch_fake._torch.distributed import Exchange, exchange_of, is_collective, run_own_kernel
from torch_fake._torch.pytree import tree_leaves
from torch_fake.cuda.machine import current_machine
from torch_fake.engine.inference.outcomes import Call
from torch_fake.engine.miss import run_handler
from torch_fake.engine.operators import Entry, Operator, handler
from torch_fake.engine.parts.contents import Origin
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.engine.values.transfers import copy_known_value, keeping_values
from torch_fake.integrations.distributed.checks import check_exchange
from torch_fake.integrations.distributed.work import Batch, Work, in_flight, on_own_stream
from torch_fake.patching import patch, ways

_REASON = "talks to other ranks"
_MADE_OF_OTHER_OPS = {"_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp"}
_COALESCES = "the fake backend does not know our collectives"

patch(dist, "Work", way=ways.custom, why="unfinished collectives must let go of their tensors with the last mode")(
    lambda undo: undo.append(in_flight.clear)
)


@handler(lambda op: is_collective(op.func), reason=_REASON, observed=False)
def communicate(call: Call, *args: Any, **kwargs: Any) -> Any:
    """As in NCCL, a call that is not asynchronous runs on the current stream."""
    mode: Any = call.engine
    arguments = call.op.bound(args, kwargs)
    exchange, device = exchange_of(call.func, arguments), call.inputs[0].device
    check_exchange(call.op.name, exchange, arguments)
    is_async = arguments.get("async_op", True) and call.op.name != "monitored_barrier_"
    communicator = exchange.group.group_name, arguments.get("src", arguments.get("dst"))
    on_stream = on_own_stream(mode.machine, device.index, communicator) if is_async and device.type == "cuda" else None
    with on_stream or contextlib.nullcontext() as done:
        _deliver(call, exchange, arguments.get("root_rank"))
        run_handler(call, _REPORT)
    if exchange.kind == "barrier" and device.type == "cuda":
        mode.machine.synchronize_stream(mode.machine.current_stream(device.index), "barrier")
    work = Work(mode.machine, done, call.inputs, exchange.received or exchange.sent) if is_async else None
    return _results(call, work)


_REPORT = Entry(lambda call, *args, **kwargs: None, reason=_REASON)  # tells observers, on the collective's stream


def _results(call: Call, work: Work | None) -> Any:
    if work is not None:
        work.sender = call.op.named(call.args, call.kwargs).get("src")
        in_flight.add(work)
    boxed = (work or finished_work()).boxed()
    return (None, boxed, (call.args[0], boxed))[len(call.func._schema.returns)]


def _deliver(call: Call, exchange: Exchange, root: int | None) -> None:
    """What this rank sends to itself stays known."""
    kind, group, _, received = exchange
    is_alone, is_root = group.size() == 1, group.rank() == root
    if kind in ("all_reduce", "reduce", "broadcast") and (is_alone or (is_root and kind == "broadcast")):
        return
    own = dict(_own_share(exchange, is_root))
    for place, target in enumerate(received):
        if isinstance(target, FakeTensor):
            if place in own and copy_known_value(own[place], target):
                continue
            target._contents.forget(Origin(f"another rank, by {kind}"))


def _own_share(exchange: Exchange, is_root: bool) -> list[tuple[int, Any]]:
    """The places among the received tensors that get one of the sent ones."""
    kind, group, sent, received = exchange
    if group.size() == 1 and len(sent) == len(received):
        return list(enumerate(sent))
    if kind == "scatter" and is_root:
        return [(0, sent[group.rank()])]
    if kind in ("all_gather", "gather") and len(sent) == 1 and len(received) == group.size():
        return [(group.rank(), sent[0])]
    return []


def _is_concrete(*args: Any, **kwargs: Any) -> bool:
    leaves = tree_leaves((args, kwargs))
    return not any(
        isinstance(leaf, torch.SymInt) or (isinstance(leaf, FakeTensor) and leaf._meta.symbolic) for leaf in leaves
    )


def _is_made_of_other_ops(op: Operator) -> bool:
    return op.func.namespace in _MADE_OF_OTHER_OPS


@handler(_is_made_of_other_ops, when=_is_concrete, reason=_REASON, observed=False)
def run_as_in_eager(call: Call, *args: Any, **kwargs: Any) -> Any:
    """Their own kernels allocate what a real run does, and call the operators above."""
    with call.engine.intercepting(), in_flight.registering():
        return run_own_kernel(call.func, args, kwargs)


@patch(dist.ProcessGroup, "_start_coalescing", why=_COALESCES)
def _start_coalescing(original: Any, group: Any, device_type: Any) -> None:
    in_flight.start_collecting()


@patch(dist.ProcessGroup, "_end_coalescing", why=_COALESCES)
def _end_coalescing(original: Any, group: Any, device_type: Any) -> Work:
    return Batch(current_machine(), in_flight.collected())


@patch(dist, "_broadcast_coalesced", why="the sender's known values would be lost in the shared buffer")
def _broadcast_coalesced(original: Any, group: Any, tensors: list[Any], buffer_size: int, src: int = 0) -> None:
    with keeping_values(tensors if group.rank() == src else ()):
        original(group, tensors, buffer_size, src)
