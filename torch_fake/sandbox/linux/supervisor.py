"""Judges the system calls by which native code and other programs could reach out of the run.

It runs in the run's parent process. It guards against accidents, and not against a program that is out to escape.
"""

from __future__ import annotations

import errno
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from torch_fake.sandbox import addresses
from torch_fake.sandbox.linux import processes, seccomp, writes
from torch_fake.sandbox.linux.seccomp import Call, Trap
from torch_fake.sandbox.policy import SHARED_MEMORY, Allowed, Sandbox, is_bytecode, is_installed, is_within

# The run's Python code talks to the supervisor by signalling a process that cannot exist.
_MAILBOX = 2**31 - 1
JOINED, VETTED, NOT_VETTED, APART = 1, 2, 3, 4

_ANY_BIT = 2**64 - 1
_TRAPS = [*map(Trap, ("connect", "bind", "sendmsg", "sendmmsg", "execve", "kill")), Trap("sendto", 4, _ANY_BIT)]
_MESSAGE_HEADER, _MESSAGE_STRIDE = struct.Struct("PI"), 64  # the start of `msghdr`, and the size of `mmsghdr`
_NAME_SERVER_PORT = 53
_MOST_EVENTS = 1000


def tell(message: int) -> None:
    """JOINED: this process is Python in the run. VETTED: this thread's next connections have been checked.

    APART: this process, and all that it starts, is a trial.
    """
    while True:
        with suppress(InterruptedError):
            return os.kill(_MAILBOX, message)


def submit(*, guards_writes: bool) -> int:
    """Put the calling thread, and all that it starts, under supervision. Gives the listener for `Supervisor`."""
    traps, absent = (writes.TRAPS, writes.ABSENT) if guards_writes else ((), ())
    return seccomp.install([*_TRAPS, *traps], ["io_uring_setup", *absent])


class Supervisor:
    def __init__(self, sandbox: Sandbox, listener: int) -> None:
        self.sandbox, self.listener = sandbox, listener
        self._joined: set[int] = set()
        self._vetted: set[int] = set()
        self._allowed: set[int] = set()  # processes that --allow-program names
        self._events: set[tuple[str, ...]] = set()
        self.shared_memory: set[str] = set()  # what the run has made there, with no overlay to take it
        self._output = {os.path.realpath(f"/proc/self/fd/{descriptor}") for descriptor in (1, 2)}
        self._roots = {os.getpid()}  # the processes below these are its to judge
        self._for_trials: Supervisor | None = None  # it allows nothing, and takes the run itself for outside

    def all_shared_memory(self) -> set[str]:
        return self.shared_memory | (self._for_trials.shared_memory if self._for_trials else set())

    def _has(self, pid: int) -> bool:
        return not self._roots.isdisjoint(processes.lineage(pid))

    def _set_apart(self, pid: int) -> None:
        if self._for_trials is None:
            sandbox = replace(self.sandbox, scratch=self.sandbox.trials, allowed=Allowed())
            self._for_trials = Supervisor(sandbox, self.listener)
            self._for_trials._roots, self._for_trials._output = set(), set()
        self._for_trials._roots.add(pid)

    def _judge_of(self, call: Call) -> Supervisor:
        if (trials := self._for_trials) is None:
            return self
        trials._roots = {pid for pid in trials._roots if os.path.exists(f"/proc/{pid}")}
        return trials if trials._roots and trials._has(processes.process_of(call.thread)) else self

    def answer_one(self) -> None:
        with suppress(OSError):  # the caller may be killed at any moment
            call = seccomp.receive(self.listener)
            try:
                judge = self._judge_of(call)
                verdict = getattr(judge, f"_{call.name}", judge._write)(call)
            except (OSError, OverflowError, struct.error):  # it cannot be read, so it cannot be judged
                verdict = errno.EPERM
            seccomp.respond(self.listener, call, verdict)

    def _record(self, *event: str) -> None:
        if event not in self._events and len(self._events) < _MOST_EVENTS:
            self._events.add(event)
            self.sandbox.record("events", *event)

    def _refuse(self, call: Call, kind: str, subject: str, error: int) -> int:
        pid = processes.process_of(call.thread)
        self._record(kind, "" if pid in self._joined else processes.name_of(pid), subject)
        return error

    def _is_allowed_program(self, call: Call) -> bool:
        return bool(self._allowed) and not self._allowed.isdisjoint(
            processes.lineage(processes.process_of(call.thread))
        )

    def _execve(self, call: Call) -> None:
        path, pid = call.text(0), processes.process_of(call.thread)
        start = f"/proc/{call.thread}/{'root' if os.path.isabs(path) else 'cwd'}"
        if os.path.lexists(f"{start}/{path}"):  # `execvp` tries each folder of PATH
            self._joined.discard(pid)
            if (name := os.path.basename(path)) in self.sandbox.allowed.programs:
                self._allowed.add(pid)
            if not name.startswith("python"):  # which joins the run
                self.sandbox.record_start(name)

    def _kill(self, call: Call) -> int | None:
        pid, signal = call.integer(0), call.integer(1)
        if pid == _MAILBOX:
            if signal == JOINED:
                self._joined.add(call.thread)
            elif signal == APART:
                if os.getpid() in self._roots:  # a trial's own trials are below it already
                    self._set_apart(call.thread)
            else:
                (self._vetted.add if signal == VETTED else self._vetted.discard)(call.thread)
            return 0
        if not signal or not pid or not os.path.exists(f"/proc/{abs(pid)}") or self._is_allowed_program(call):
            return None
        if (pid == -os.getpgrp() and os.getpid() in self._roots) or (pid != -1 and self._has(abs(pid))):
            return None
        return self._refuse(call, "signal", f"process {pid}", errno.EPERM)

    def _bind(self, call: Call) -> int | None:
        address = _decode(call, call.arguments[1], call.integer(2))
        is_file = isinstance(address, str) and address.startswith(os.sep)
        if is_file and not self.sandbox.has_overlayfs and not self._may_change(str(address)):
            return self._refuse(call, "write", str(address), errno.EROFS)
        if isinstance(address, str):
            if not os.path.lexists(f"/proc/{call.thread}/root/{address}" if is_file else ""):
                addresses.claim(self.sandbox, address)
        elif address is not None:  # whose port may be for the kernel to choose
            addresses.claim_socket(self.sandbox, os.stat(f"/proc/{call.thread}/fd/{call.integer(0)}").st_ino)
        return None

    def _connect(self, call: Call) -> int | None:
        return self._reach(call, [(call.arguments[1], call.integer(2))])

    def _sendto(self, call: Call) -> int | None:
        return self._reach(call, [(call.arguments[4], call.integer(5))])

    def _sendmsg(self, call: Call) -> int | None:
        return self._reach(call, list(_destinations(call, 1)))

    def _sendmmsg(self, call: Call) -> int | None:
        return self._reach(call, list(_destinations(call, call.integer(2))))

    def _reach(self, call: Call, destinations: list[tuple[int, int]]) -> int | None:
        if not destinations or call.thread in self._vetted or self._is_allowed_program(call):
            return None
        is_joined = processes.process_of(call.thread) in self._joined
        if is_joined and self.sandbox.allowed.uploads:
            return None
        for address in filter(None, (_decode(call, *destination) for destination in destinations)):
            is_look_up = is_joined and isinstance(address, tuple) and address[1] == _NAME_SERVER_PORT
            if not is_look_up and (error := addresses.refusal(self.sandbox, address)):
                is_outside = error == addresses.OUTSIDE
                return self._refuse(call, "network", addresses.describe(address), error) if is_outside else error
        return None

    def _write(self, call: Call) -> int | None:
        for path in writes.changed_by(call):
            if not self._may_change(path):
                return errno.EROFS if is_bytecode(path) else self._refuse(call, "write", path, errno.EROFS)
        return None

    def _may_change(self, path: str) -> bool:
        if is_within(path, SHARED_MEMORY) and path != SHARED_MEMORY:
            entry = os.sep.join(path.split(os.sep)[:4])
            if not os.path.lexists(entry) and not self.sandbox.is_allowed(entry):
                self.shared_memory.add(entry)
            if entry in self.shared_memory:
                return True
        elif path in self._output or (is_within(path, "/proc") and not is_within(path, "/proc/sys")):
            return True
        is_cache = is_bytecode(path) and is_installed(path)
        return is_cache or any(is_within(path, folder) for folder in self.sandbox.writable)


def _destinations(call: Call, count: int) -> Iterator[tuple[int, int]]:
    for index in range(count):
        header = call.read(call.arguments[1] + index * _MESSAGE_STRIDE, _MESSAGE_HEADER.size)
        pointer, size = _MESSAGE_HEADER.unpack(header)
        if pointer and size:
            yield pointer, size


def _decode(call: Call, pointer: int, size: int) -> addresses.Address | None:
    """A `sockaddr`, or None for one that stays in the kernel."""
    raw = call.read(pointer, size)
    (family,) = struct.unpack_from("H", raw)
    if family == socket.AF_UNIX:
        if raw[2:3] in (b"", b"\0"):
            return os.fsdecode(raw[2:]) or None
        path = os.fsdecode(raw[2:].partition(b"\0")[0])
        return os.path.normpath(os.path.join(os.readlink(f"/proc/{call.thread}/cwd"), path))
    if family in (socket.AF_INET, socket.AF_INET6):
        host = raw[4:8] if family == socket.AF_INET else raw[8:24]
        return socket.inet_ntop(family, host), int.from_bytes(raw[2:4], "big")
    return None if family in (socket.AF_UNSPEC, socket.AF_NETLINK) else (f"address family {family}", 0)
