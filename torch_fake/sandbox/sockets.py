"""Python's sockets reach only the run's own, and the servers that an HTTP client is about to read from."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch_fake.engine.diagnostics.errors import explain
from torch_fake.patching import Scope, patch
from torch_fake.patching.activation import this_thread
from torch_fake.sandbox import addresses
from torch_fake.sandbox.linux import supervisor
from torch_fake.sandbox.policy import Sandbox
from torch_fake.sandbox.refusals import RefusedAccess

_INTERNET = (socket.AF_INET, socket.AF_INET6)
_in_checked_client = ContextVar("in_checked_client", default=False)


@contextmanager
def checked_client() -> Iterator[None]:
    """For an HTTP client whose requests are checked: it may connect anywhere."""
    token = _in_checked_client.set(True)
    try:
        yield
    finally:
        _in_checked_client.reset(token)


def closed_sandbox() -> Sandbox | None:
    """The thread's, unless the user lets it send."""
    return None if this_thread.sandbox is None or this_thread.sandbox.allowed.uploads else this_thread.sandbox


def _vetted(function: Any, *args: Any, **kwargs: Any) -> Any:
    if this_thread.sandbox is None or not this_thread.sandbox.has_supervisor:
        return function(*args, **kwargs)
    try:
        supervisor.tell(supervisor.VETTED)
        return function(*args, **kwargs)
    finally:
        supervisor.tell(supervisor.NOT_VETTED)


def _address(connection: socket.socket, given: Any) -> addresses.Address:
    if connection.family != socket.AF_UNIX:
        return os.fsdecode(given[0]) if connection.family in _INTERNET else str(connection.family), given[1]
    name = os.fsdecode(given)
    return name if name.startswith("\0") else os.path.abspath(name)


def _require_inside(connection: socket.socket, given: Any) -> None:
    if (sandbox := closed_sandbox()) is None or connection.family == getattr(socket, "AF_NETLINK", None):
        return
    address = _address(connection, given)
    if (error := addresses.refusal(sandbox, address)) == addresses.OUTSIDE:
        problem = "a dry run talks to other programs only to read over HTTP."
        raise RefusedAccess(explain(problem, addresses.describe(address), "Turn it off, or pass --allow-uploads."))
    if error:
        raise OSError(error, os.strerror(error))


@patch(socket, "getaddrinfo", scope=Scope.RUN, why="the supervisor must let names be looked up")
def _look_up(original: Any, *args: Any, **kwargs: Any) -> Any:
    """To sort its answers, the C library connects a datagram socket to each."""
    return _vetted(original, *args, **kwargs)


@patch(socket.socket, "bind", scope=Scope.RUN, why="the run may connect to its own sockets")
def _bind(original: Any, connection: socket.socket, address: Any) -> None:
    """The socket is the run's own from now on."""
    original(connection, address)
    if this_thread.sandbox is not None and connection.family in (socket.AF_UNIX, *_INTERNET):
        addresses.claim(this_thread.sandbox, _address(connection, connection.getsockname()))


@patch(socket.socket, "connect", scope=Scope.RUN, why="a dry run sends nothing")
def _connect(original: Any, connection: socket.socket, address: Any) -> Any:
    """A datagram socket sends nothing yet: programs connect one to learn their own address."""
    if connection.family not in _INTERNET or not (_in_checked_client.get() or connection.type == socket.SOCK_DGRAM):
        _require_inside(connection, address)
    return _vetted(original, connection, address)


@patch(socket.socket, "connect_ex", scope=Scope.RUN, why="a dry run sends nothing")
def _connect_for_errno(original: Any, connection: socket.socket, address: Any) -> int:
    """As `connect`, which this gives the error of."""
    try:
        return _connect(original, connection, address)
    except OSError as error:
        return error.errno or addresses.OUTSIDE


@patch(socket.socket, "send", "sendall", "sendto", "sendmsg", scope=Scope.RUN, why="a dry run sends nothing")
def _send(original: Any, connection: socket.socket, *args: Any) -> Any:
    """Each datagram has its own destination."""
    if original.__name__ == "sendto" or len(args) == 4:
        _require_inside(connection, args[-1])
    elif connection.type == socket.SOCK_DGRAM and connection.family in _INTERNET:
        _require_inside(connection, connection.getpeername())
    return original(connection, *args)
