"""Process groups. Whichever backend the program asks for, it gets torch's fake one, under the name that it gave."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d

from torch_fake._torch.distributed import fake_backend_for, name_backend
from torch_fake.engine.diagnostics.errors import DataDependentOutputException, explain
from torch_fake.patching import patch, ways


class LoneStore(dist.Store):
    """Holds what this rank puts in. A real store would wait for the other keys until it timed out."""

    def __init__(self, host_name: str = "", port: int = 0, *others: Any, **options: Any) -> None:
        super().__init__()
        self.host, self.port = host_name, port
        self._values: dict[str, bytes] = {}
        _stores.append(self)

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else bytes(value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def add(self, key: str, value: int) -> int:
        total = int(self._values.get(key, 0)) + value
        self.set(key, str(total))
        return total

    def compare_set(self, key: str, expected_value: Any, desired_value: Any) -> bytes:
        expected = expected_value.encode() if isinstance(expected_value, str) else bytes(expected_value)
        if self._values.get(key, b"") == expected:
            self.set(key, desired_value)
        return self._values.get(key, expected)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        if not self.check(keys):
            problem = "the program waits for a key that another rank would put in the store."
            raise DataDependentOutputException(explain(problem, ", ".join(keys), "Run the rank that sets it."))

    def delete_key(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def num_keys(self) -> int:
        return len(self._values)

    def clone(self) -> LoneStore:
        return self


_stores: list[LoneStore] = []  # C++ does not keep the Python half of a store alive

_without_sockets = functools.partial(patch, why="a real store opens sockets or files, and waits for the other ranks")
_without_sockets(dist, "TCPStore", "FileStore", way=ways.torch_class)(LoneStore)
_without_sockets(dist, "HashStore", way=ways.torch_class, if_absent="skip")(LoneStore)  # Windows has none
_without_sockets(distributed_c10d, "_store_based_barrier")(lambda original, *args, **kwargs: None)


@_without_sockets("torch.distributed.rendezvous", "_create_c10d_store", "FileStore")
def _new_store(original: Any, *args: Any, **kwargs: Any) -> LoneStore:
    return LoneStore()


_with_nccl = functools.partial(patch, why="the virtual GPU has NCCL, also on a build without it")
_splitting = functools.partial(patch, why="not every version of the fake backend can be split")


@_with_nccl(dist, "is_nccl_available")
@_with_nccl(distributed_c10d, "is_nccl_available")
def _has_nccl(original: Callable[[], bool]) -> bool:
    return True


@_with_nccl(distributed_c10d, "default_pg_nccl_timeout", way=ways.value)
def _nccl_timeout(original: timedelta | None) -> timedelta:
    return original or timedelta(minutes=10)


@patch(distributed_c10d, "_new_process_group_helper", why="a real backend would connect to the other ranks")
def _new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    backend = call.arguments["backend"]
    if backend == "fake":
        return original(*args, **kwargs)
    call.arguments.update(backend=fake_backend_for(backend), backend_options=None)
    group, store = original(*call.args, **call.kwargs)
    if isinstance(group, dist.ProcessGroup):
        name_backend(group, backend)
    return group, store


@_splitting(dist, "split_group")
@_splitting(distributed_c10d, "split_group")
@_splitting(device_mesh, "split_group")
def _split_group(
    original: Any,
    parent_pg: Any = None,
    split_ranks: Any = None,
    timeout: Any = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    **options: Any,
) -> Any:
    if not split_ranks or not all(split_ranks):
        raise ValueError("split_ranks cannot be None or empty, and neither can a group in it")
    parent: Any = parent_pg or dist.group.WORLD
    ranks = next((ranks for ranks in split_ranks if parent.rank() in ranks), None)
    if ranks is None:
        return dist.GroupMember.NON_GROUP_MEMBER
    members, backend = [dist.get_global_rank(parent, rank) for rank in ranks], options.get("backend")
    return dist.new_group(
        members, timeout, backend or dist.get_backend(parent), group_desc=group_desc, sort_ranks=False
    )
