"""Which sockets are the run's own. Its processes may talk to each other freely, and to nobody else."""

from __future__ import annotations

import errno
import functools
import hashlib
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from torch_fake.sandbox.policy import Sandbox

# A host and a port, or a Unix socket's absolute path or abstract name.
Address = tuple[str, int] | str

OUTSIDE = errno.EACCES

# The C library asks these for the names of users and hosts.
_NAME_SERVICES = (
    "/run/nscd/",
    "/var/run/nscd/",
    "/var/lib/sss/pipes/nss",
    "/run/systemd/userdb/",
    "/run/systemd/resolve/",
)


def describe(address: Address) -> str:
    return address.replace("\0", "@") if isinstance(address, str) else f"{address[0]}:{address[1]}"


def _mark(sandbox: Sandbox, name: str) -> Path:
    return Path(sandbox.scratch, "sockets", name)


def _name(address: Address) -> str:
    return hashlib.sha256(os.fsencode(address)).hexdigest() if isinstance(address, str) else f"port-{address[1]}"


def claim(sandbox: Sandbox, address: Address) -> None:
    _mark(sandbox, _name(address)).touch()


def claim_socket(sandbox: Sandbox, inode: int) -> None:
    _mark(sandbox, f"inode-{inode}").touch()


def refusal(sandbox: Sandbox, address: Address) -> int | None:
    """None if what is sent there stays in the run. OUTSIDE, or the `errno` that says that nobody is there."""
    if isinstance(address, str):
        if address.startswith(_NAME_SERVICES) or _mark(sandbox, _name(address)).exists():
            return None
        return errno.ENOENT if address.startswith(os.sep) and not os.path.exists(address) else OUTSIDE
    if not _is_this_machine(address[0]):
        return OUTSIDE
    if not sandbox.has_supervisor:
        return None if _mark(sandbox, _name(address)).exists() else OUTSIDE
    are_ours = [_mark(sandbox, f"inode-{inode}").exists() for inode in _sockets_at(address[1])]
    return errno.ECONNREFUSED if not are_ours else None if all(are_ours) else OUTSIDE


@functools.lru_cache(maxsize=256)
def _is_this_machine(host: str) -> bool:
    """A socket can be bound only to an address of its own machine, or to a multicast one."""
    with suppress(OSError, ValueError):
        family, _, _, _, local = socket.getaddrinfo(host or "localhost", 0, type=socket.SOCK_STREAM)[0]
        with closing(socket.SocketType(family, socket.SOCK_STREAM)) as probe:
            probe.bind(local)
        return not ipaddress.ip_address(local[0]).is_multicast
    return False


def _sockets_at(port: int) -> Iterator[str]:
    """The inodes of those that listen there."""
    for table, listening in ("tcp", "0A"), ("tcp6", "0A"), ("udp", "07"), ("udp6", "07"):
        with suppress(FileNotFoundError), open(f"/proc/net/{table}") as rows:
            for row in map(str.split, rows):
                if row[3] == listening and int(row[1].rpartition(":")[2], 16) == port:
                    yield row[9]
