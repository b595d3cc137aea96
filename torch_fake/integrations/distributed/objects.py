"""Collectives of Python objects. Every rank is taken to give what this one gives."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_fake._torch.classes import default_group
from torch_fake._torch.distributed import device_types
from torch_fake.engine.diagnostics.errors import DataDependentOutputException, explain
from torch_fake.engine.unknown_numbers import current_assumptions
from torch_fake.patching import patch, ways

SAME_OBJECTS = "every rank gives the same Python object as this one"


def _replaces_collective(function: Callable[..., Any]) -> None:
    """The function gets the original's arguments, and is not called on a rank outside the group."""

    @patch(dist, function.__name__, way=ways.everywhere, why="it would unpickle unknown bytes from other ranks")
    def replacement(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        if call.arguments["group"] == dist.GroupMember.NON_GROUP_MEMBER:
            return original(*args, **kwargs)
        return function(**call.arguments | {"group": call.arguments["group"] or default_group()})


def _message(data: bytes, group: Any, copies: int = 1) -> Tensor:
    return torch.empty(copies * len(data), dtype=torch.uint8, device="cpu" if "cpu" in device_types(group) else "cuda")


def _root(group: Any, global_rank: int | None, group_rank: int | None) -> int:
    if group_rank is not None:
        return group_rank
    return dist.get_group_rank(group, global_rank or 0)


def _fill_with_copies(objects: list[Any], data: bytes, group: Any) -> None:
    if group.size() > 1:
        current_assumptions().note(SAME_OBJECTS)
    for rank in range(group.size()):
        objects[rank] = pickle.loads(data)


def _from_another_rank(collective: str, sender: int | None) -> DataDependentOutputException:
    problem = "the program needs an object that only another rank has."
    remedy = "Run the rank that sends it" + ("." if sender is None else f", with --rank {sender}.")
    return DataDependentOutputException(explain(problem, collective, remedy))


@_replaces_collective
def all_gather_object(object_list: list[Any], obj: Any, group: Any, **options: Any) -> None:
    data = pickle.dumps(obj)
    dist.all_gather(list(_message(data, group, group.size()).chunk(group.size())), _message(data, group), group)
    _fill_with_copies(object_list, data, group)


@_replaces_collective
def gather_object(obj: Any, object_gather_list: Any, dst: Any, group: Any, group_dst: Any, **options: Any) -> None:
    data, root = pickle.dumps(obj), _root(group, dst, group_dst)
    if bool(object_gather_list) != (root == group.rank()):
        raise ValueError("Argument ``gather_list`` must be specified on the destination rank, and on no other.")
    parts = list(_message(data, group, group.size()).chunk(group.size())) if object_gather_list else None
    dist.gather(_message(data, group), parts, group=group, group_dst=root)
    if object_gather_list:
        _fill_with_copies(object_gather_list, data, group)


@_replaces_collective
def broadcast_object_list(object_list: list[Any], src: Any, group: Any, group_src: Any, **options: Any) -> None:
    root = _root(group, src, group_src)
    if root != group.rank():  # its list may hold only placeholders, such as None, 0 or ""
        raise _from_another_rank("broadcast_object_list", dist.get_global_rank(group, root))
    dist.broadcast(_message(pickle.dumps(object_list), group), group=group, group_src=root)


@_replaces_collective
def scatter_object_list(
    scatter_object_output_list: Any,
    scatter_object_input_list: Any,
    src: Any,
    group: Any,
    group_src: Any,
    **options: Any,
) -> None:
    root = _root(group, src, group_src)
    if root != group.rank():
        raise _from_another_rank("scatter_object_list", dist.get_global_rank(group, root))
    if not scatter_object_output_list or scatter_object_input_list is None:
        raise ValueError("scatter_object_list needs a list of inputs on the source rank, and an output list of size 1.")
    parts = [pickle.dumps(each) for each in scatter_object_input_list]
    longest = max(parts, key=len)
    dist.scatter(_message(longest, group), [_message(longest, group) for _ in parts], group=group, group_src=root)
    scatter_object_output_list[0] = pickle.loads(parts[root])


@_replaces_collective
def send_object_list(object_list: list[Any], dst: Any, group: Any, group_dst: Any, **options: Any) -> None:
    dist.send(_message(pickle.dumps(object_list), group), dst, group, group_dst=group_dst)


@_replaces_collective
def recv_object_list(src: Any, group: Any, group_src: Any, **options: Any) -> None:
    raise _from_another_rank("recv_object_list", src if group_src is None else dist.get_global_rank(group, group_src))
