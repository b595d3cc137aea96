"""seccomp's user notification: chosen system calls of a process, and of all that it starts, wait for a verdict."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Iterable
from typing import NamedTuple

from torch_fake.sandbox.linux import libc

# From linux/seccomp.h, linux/bpf_common.h and linux/audit.h.
_SET_MODE_FILTER, _SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 1, 1 << 2, 1 << 3, 1 << 5
_ALLOW, _NOTIFY, _NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENOSYS
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ARCHITECTURES, _X32_CALLS = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}, 0x40000000
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION, _RESPONSE = struct.Struct("QII iIQ 6Q"), struct.Struct("QqiI")
_PAGE = 4096
_NAMES = {number: name for name, number in libc.NUMBERS.items()}


class Trap(NamedTuple):
    """A system call; with `bits`, only where that argument has one of them set."""

    name: str
    argument: int = 0
    bits: int = 0


class Call(NamedTuple):
    identifier: int
    thread: int
    name: str
    arguments: tuple[int, ...]

    def integer(self, position: int) -> int:
        return ctypes.c_int(self.arguments[position]).value

    def read(self, address: int, size: int) -> bytes:
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), min(size, _PAGE), address)

    def text(self, position: int) -> str:
        address = self.arguments[position]
        return os.fsdecode(self.read(address, _PAGE).partition(b"\0")[0]) if address else ""


def install(traps: Iterable[Trap], absent: Iterable[str]) -> int:
    """For the calling thread, and for good. Gives the listener. `absent` calls fail as on an older kernel."""
    if libc.MACHINE not in _ARCHITECTURES:
        raise OSError(f"the system calls of {libc.MACHINE} are not known")
    program = [
        (_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURES[libc.MACHINE]), (_RETURN, 0, 0, _NO_SUCH_CALL),
        (_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _X32_CALLS), (_RETURN, 0, 0, _NO_SUCH_CALL),
    ]  # fmt: skip
    bodies = {trap.name: _notifying(trap) for trap in traps} | {
        name: [(_RETURN, 0, 0, _NO_SUCH_CALL)] for name in absent
    }
    for name, body in bodies.items():
        if name in libc.NUMBERS:
            program += [(_IF_EQUAL, 0, len(body), libc.NUMBERS[name]), *body]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    header, flags = struct.pack("HP", len(program), ctypes.addressof(code)), _NEW_LISTENER | _SPEC_ALLOW
    libc.call("prctl", libc.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    try:
        return libc.syscall("seccomp", _SET_MODE_FILTER, flags | _WAIT_KILLABLE_RECV, header)
    except OSError:  # before Linux 5.19
        return libc.syscall("seccomp", _SET_MODE_FILTER, flags, header)


def _notifying(trap: Trap) -> list[tuple[int, int, int, int]]:
    if not trap.bits:
        return [(_RETURN, 0, 0, _NOTIFY)]
    low_word = 16 + 8 * trap.argument
    return [
        (_LOAD, 0, 0, low_word), (_IF_ANY_BIT, 3, 0, trap.bits & 0xFFFFFFFF),
        (_LOAD, 0, 0, low_word + 4), (_IF_ANY_BIT, 1, 0, trap.bits >> 32),
        (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY),
    ]  # fmt: skip


def receive(listener: int) -> Call:
    fcntl.ioctl(listener, _RECEIVE, buffer := bytearray(_NOTIFICATION.size))
    identifier, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
    return Call(identifier, thread, _NAMES[number], tuple(arguments))


def respond(listener: int, call: Call, error: int | None) -> None:
    """With None the call goes on. Otherwise it returns at once, with this `errno`, or with success for 0."""
    response = _RESPONSE.pack(call.identifier, 0, -(error or 0), _CONTINUE if error is None else 0)
    fcntl.ioctl(listener, _SEND, bytearray(response))
