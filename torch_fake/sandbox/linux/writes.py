"""Which files a system call would change. Without overlayfs, the supervisor refuses those that are real."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from torch_fake.sandbox.linux.libc import AT_FDCWD
from torch_fake.sandbox.linux.seccomp import Call, Trap

_FOR_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_AT_SYMLINK_NOFOLLOW = 0x100
_OWN_FILES = {"/dev/stdout": "/fd/1", "/dev/stderr": "/fd/2", "/dev/fd/": "/fd/", "/proc/self/": "/"}


class _Operand(NamedTuple):
    """The positions of a descriptor, of a path relative to it, and of flags that may say not to follow a link."""

    descriptor: int | None
    path: int | None
    follows: bool = False
    flags: int | None = None


_FILE, _ENTRY, _OPEN_FILE = _Operand(None, 0, True), _Operand(None, 0), _Operand(0, None, True)
_FILE_AT, _ENTRY_AT = _Operand(0, 1, True), _Operand(0, 1)
_OPERANDS: dict[str, tuple[_Operand, ...]] = {
    **dict.fromkeys(("open", "creat", "truncate", "chmod", "chown", "utime", "utimes"), (_FILE,)),
    **dict.fromkeys(("setxattr", "removexattr"), (_FILE,)),
    **dict.fromkeys(("mkdir", "rmdir", "unlink", "mknod", "lchown", "lsetxattr", "lremovexattr"), (_ENTRY,)),
    **dict.fromkeys(("fchmod", "fchown", "fsetxattr", "fremovexattr"), (_OPEN_FILE,)),
    **dict.fromkeys(("openat", "fchmodat", "futimesat"), (_FILE_AT,)),
    **dict.fromkeys(("mkdirat", "mknodat", "unlinkat"), (_ENTRY_AT,)),
    **dict.fromkeys(("rename", "link"), (_ENTRY, _Operand(None, 1))),  # a hard link would write through
    **dict.fromkeys(("renameat", "renameat2", "linkat"), (_ENTRY_AT, _Operand(2, 3))),
    "symlink": (_Operand(None, 1),),
    "symlinkat": (_Operand(1, 2),),
    "fchownat": (_Operand(0, 1, True, 4),),
    "utimensat": (_Operand(0, 1, True, 3),),
}
_CREATING = {"open", "openat", "creat", "mkdir", "mkdirat", "mknod", "mknodat", "symlink", "symlinkat"}
_OPENING = {"open": Trap("open", 1, _FOR_WRITING), "openat": Trap("openat", 2, _FOR_WRITING), "creat": Trap("creat")}

TRAPS = [_OPENING.get(name, Trap(name)) for name in _OPERANDS]
ABSENT = ("openat2", "fchmodat2", "setxattrat", "removexattrat", "file_setattr")


def changed_by(call: Call) -> list[str]:
    """Leaves out what fails anyway, so that it fails with its own error, as `mkdir -p` needs."""
    paths = list(_paths(call))
    if call.name not in _CREATING:
        return paths if os.path.lexists(paths[0]) else []
    if not os.path.lexists(paths[0]):
        return paths if os.path.isdir(os.path.dirname(paths[0])) else []
    is_stream = stat.S_IFMT(os.lstat(paths[0]).st_mode) in (stat.S_IFCHR, stat.S_IFIFO)
    return paths if call.name in _OPENING and not is_stream else []


def _paths(call: Call) -> Iterator[str]:
    for operand in _OPERANDS[call.name]:
        descriptor = AT_FDCWD if operand.descriptor is None else call.integer(operand.descriptor)
        follows = operand.follows and not (operand.flags and call.arguments[operand.flags] & _AT_SYMLINK_NOFOLLOW)
        text = "" if operand.path is None else call.text(operand.path)
        yield resolve(call.thread, text, descriptor, follow=follows)


def resolve(thread: int, text: str, descriptor: int = AT_FDCWD, *, follow: bool) -> str:
    """The path as that thread means it."""
    own = f"/proc/{thread}"
    for alias, meaning in _OWN_FILES.items():
        if text.startswith(alias):
            text = own + meaning + text.removeprefix(alias)
    path = os.path.join(f"{own}/cwd" if descriptor == AT_FDCWD else f"{own}/fd/{descriptor}", text).rstrip(os.sep)
    folder, name = os.path.split(path)
    return os.path.realpath(path) if follow or not text else os.path.join(os.path.realpath(folder), name)
