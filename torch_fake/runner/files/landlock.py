"""Linux's Landlock, from 5.13 on: a thread, and all that it starts, gives up writing outside some folders."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

# From linux/landlock.h and linux/prctl.h. The call numbers are the same on every architecture that torch supports.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WRITE_FILE, _MOVE_ACROSS_FOLDERS, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
# Terminals, semaphores and shared memory; thread names; and output that is redirected to a file.
_ALWAYS_WRITABLE = ("/dev", "/proc", "/dev/stdout", "/dev/stderr")


def version() -> int:
    """0 where there is no Landlock."""
    return max(ctypes.CDLL(None).syscall(_CREATE_RULESET, None, 0, _ASK_VERSION), 0) if sys.platform == "linux" else 0


def restrict_thread(writable: Iterable[str]) -> None:
    libc, known = ctypes.CDLL(None, use_errno=True), version()
    on_files = _WRITE_FILE | (_TRUNCATE if known >= 3 else 0)
    on_folders = on_files | _REMOVE_AND_MAKE | (_MOVE_ACROSS_FOLDERS if known >= 2 else 0)
    ruleset = _checked(libc.syscall(_CREATE_RULESET, struct.pack("Q", on_folders), 8, 0))
    for path in (*writable, *_ALWAYS_WRITABLE):
        if os.path.isdir(path) or os.path.isfile(path):
            descriptor = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", on_folders if os.path.isdir(path) else on_files, descriptor)
            libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)  # refused only for files that need no rule
            os.close(descriptor)
    _checked(libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0))
    _checked(libc.syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
