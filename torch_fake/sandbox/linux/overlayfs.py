"""A copy-on-write view of the whole file system, made by the kernel for a process with no privileges.

In a user namespace a lower layer can have no mount below it. So the tree is built again under a new root: a folder
with no mount below it gets an overlay, and one that leads to mounts gets an overlay on a skeleton of its entries.
"""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import stat
import struct
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from torch_fake.sandbox.linux import libc
from torch_fake.sandbox.policy import Sandbox, is_within

# From linux/sched.h, linux/mount.h, linux/fcntl.h and linux/capability.h.
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE, _MNT_DETACH = 1 << 12, 1 << 14, 1 << 18, 2
_AT_RECURSIVE, _MOUNT_ATTR_RDONLY, _CAPABILITY_VERSION_3 = 0x8000, 1, 0x20080522

_KERNEL_FOLDERS = ("/proc", "/sys")
_SERVICE_FOLDERS = ("/dev", "/run")  # devices and sockets, which do not work through an overlay
_HOLD_NO_FILES = {"devpts", "mqueue", "hugetlbfs", "nsfs", "cgroup", "cgroup2", "proc", "sysfs", "autofs", "bpf"}
_MOST_SKELETON_ENTRIES, _LARGEST_COPIED_BYTES = 400, 1 << 18


class Unsuitable(OSError):
    """overlayfs would mount here, and refuse writes that a real run could make."""


def enter_namespaces() -> None:
    """Only a process with one thread can. Its parent must then call `map_owners`."""
    libc.call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)


def map_owners(pid: int) -> None:
    """Every user as itself, which only root may ask for; otherwise this user alone."""
    for name, own in ("uid_map", os.geteuid()), ("gid_map", os.getegid()):
        ranges = [line.split() for line in Path("/proc/self", name).read_text().splitlines()]
        try:
            Path(f"/proc/{pid}", name).write_text("".join(f"{first} {first} {count}\n" for first, _, count in ranges))
        except PermissionError:
            Path(f"/proc/{pid}/setgroups").write_text("deny")
            Path(f"/proc/{pid}", name).write_text(f"{own} {own} 1")


def lay_over_everything(sandbox: Sandbox, places: Iterable[str], planted: Mapping[str, str]) -> None:
    """Make the overlay this process's root. `places` are where the script may write; `planted` files appear in it."""
    here = os.getcwd()
    os.setxattr(sandbox.scratch, "user.torch_fake", b"")  # overlayfs marks opaque folders in this way
    libc.call("mount", None, "/", None, _MS_REC | _MS_PRIVATE, None)
    tree = _Tree(sandbox)
    if here != os.sep and tree.mounts_below(here):
        raise Unsuitable("a file system is mounted below the current folder")
    folders = {_nearest_folder(place) for place in (here, *places)}
    folders = {each for each in folders if os.access(each, os.W_OK) and not _is_outside_overlay(sandbox, each)}
    for folder in folders:
        tree.prepare_for_writes(folder)
    for path, text in planted.items():
        Path(tree.copy_up(os.path.dirname(path)), os.path.basename(path)).write_text(text)
    tree.lay(os.sep)
    for folder in sandbox.writable:
        tree.bind(folder, read_only=False)
    for path in _listening_sockets():
        with suppress(OSError):
            tree.bind(path)
    if barred := [folder for folder in folders if _is_read_only(tree.root + folder)]:
        raise Unsuitable(f"overlayfs cannot be laid over {barred[0]}")
    os.chdir(tree.root)
    libc.syscall("pivot_root", ".", ".")
    libc.call("umount2", ".", _MNT_DETACH)
    os.chdir(here)
    _drop_capabilities()


def make_read_only(*, but: str) -> None:
    """For the calling process, which has one thread, and all that it starts."""
    owners = {"uid_map": os.geteuid(), "gid_map": os.getegid()}
    if os.geteuid():
        enter_namespaces()
        Path("/proc/self/setgroups").write_text("deny")
        for name, own in owners.items():
            Path("/proc/self", name).write_text(f"{own} {own} 1")
    else:
        libc.call("unshare", _CLONE_NEWNS)
    libc.call("mount", but, but, None, _MS_BIND, None)
    _set_attributes(os.sep, add=_MOUNT_ATTR_RDONLY)
    _set_attributes(but, clear=_MOUNT_ATTR_RDONLY)
    _drop_capabilities()


def _set_attributes(path: str, *, add: int = 0, clear: int = 0) -> None:
    attributes = struct.pack("4Q", add, clear, 0, 0)
    libc.syscall("mount_setattr", libc.AT_FDCWD, path, _AT_RECURSIVE, attributes, len(attributes))


def _drop_capabilities() -> None:
    if os.geteuid():  # or the script would pass permission checks that a real run fails
        libc.call("capset", ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0)), bytes(24))


class _Tree:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox, self.mounts, self.overlays = sandbox, _mounts(), 0
        self.private = os.path.join(sandbox.scratch, "mounts")
        self.root = os.path.join(self.private, "root")
        os.mkdir(self.private)
        libc.call("mount", "tmpfs", self.private, "tmpfs", 0, None)
        os.mkdir(self.root)

    def mounts_below(self, folder: str) -> list[str]:
        return [point for point in self.mounts if point != folder and is_within(point, folder)]

    def prepare_for_writes(self, folder: str) -> None:
        """The kernel does not copy up what belongs to an unmapped owner, so the way to the folder is made now."""
        status = os.stat(folder)
        if not (_is_mapped("uid", status.st_uid) and _is_mapped("gid", status.st_gid)) and not _is_public(status):
            raise Unsuitable(f"{folder} belongs to another user or group")
        self.copy_up(folder)

    def copy_up(self, folder: str) -> str:
        upper = self.sandbox.top + folder
        if not os.path.isdir(upper):
            if folder != os.sep:
                self.copy_up(os.path.dirname(folder))
            status = os.stat(folder)
            os.mkdir(upper)
            os.chmod(upper, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
            os.utime(upper, ns=(status.st_atime_ns, status.st_mtime_ns))
        return upper

    def lay(self, folder: str) -> None:
        if folder in _KERNEL_FOLDERS:
            self.bind(folder, read_only=folder != "/proc")  # a process writes to its own entries
            if folder == "/proc":
                self.bind("/proc/sys")
        elif folder in _SERVICE_FOLDERS or not self._try_overlay(folder):
            self.bind(folder)
            below = self.mounts_below(folder)
            for point in below:
                is_topmost = not any(point != other and is_within(point, other) for other in below)
                if is_topmost and self.mounts[point] not in _HOLD_NO_FILES and _can_add_to(point):
                    self.lay(point)

    def _try_overlay(self, folder: str) -> bool:
        try:
            if not self.mounts_below(folder):
                return self.mounts.get(folder) not in _HOLD_NO_FILES and self._overlay(folder, lower=folder)
            entries = list(os.scandir(folder))
            if len(entries) > _MOST_SKELETON_ENTRIES:
                return False
            skeleton = os.path.join(self.private, str(self.overlays))
            os.mkdir(skeleton)
            bound = [entry for entry in entries if not self._add_to_skeleton(entry, skeleton)]
            self._overlay(folder, lower=skeleton)
        except OSError:
            if folder == os.sep:
                raise
            return False
        for entry in bound:
            with suppress(FileNotFoundError, PermissionError):  # gone by now, or another user's
                self.lay(entry.path) if entry.is_dir() else self.bind(entry.path)
        return True

    def _add_to_skeleton(self, entry: os.DirEntry[str], skeleton: str) -> bool:
        """False if it has added only a mount point."""
        copy = os.path.join(skeleton, entry.name)
        if entry.is_dir(follow_symlinks=False):
            os.mkdir(copy)
            return False
        with suppress(OSError):
            if entry.is_symlink() or (entry.is_file() and entry.stat().st_size <= _LARGEST_COPIED_BYTES):
                shutil.copy2(entry.path, copy, follow_symlinks=False)
                return True
        Path(copy).touch()
        return False

    def _overlay(self, folder: str, *, lower: str) -> bool:
        self.overlays += 1
        os.makedirs(work := os.path.join(self.sandbox.scratch, "work", str(self.overlays)))
        with ExitStack() as descriptors:  # which stand for paths that may hold commas and colons
            options = ["userxattr", "volatile"]  # without the second, unmounting syncs the whole disk
            for name, path in ("lowerdir", lower), ("upperdir", self.copy_up(folder)), ("workdir", work):
                descriptors.callback(os.close, descriptor := os.open(path, os.O_PATH))
                options.append(f"{name}=/proc/self/fd/{descriptor}")
            libc.call("mount", "overlay", self.root + folder, "overlay", 0, ",".join(options))
        return True

    def bind(self, path: str, *, read_only: bool = True) -> None:
        flags = _MS_BIND | (0 if path == self.sandbox.scratch else _MS_REC)  # not the new root inside itself
        libc.call("mount", path, self.root + path, None, flags, None)
        if read_only:
            _set_attributes(self.root + path, add=_MOUNT_ATTR_RDONLY)


def _mounts() -> dict[str, str]:
    """Each mount point's kind of file system."""
    mounts, triggers = {}, []
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines():
        own, _, shared = line.partition(" - ")
        point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), own.split(" ")[4])
        mounts[point] = kind = shared.split(" ")[0]
        if kind == "autofs" and not point.startswith(("/proc/", "/sys/", "/dev/", "/boot", "/efi")):
            triggers.append(point)
    if waiting := [point for point in triggers if mounts[point] == "autofs"]:
        raise Unsuitable(f"{waiting[0]} is mounted on demand")
    return mounts


def _listening_sockets() -> set[str]:
    """Whether the run may connect to one is for the supervisor to say."""
    rows = [line.split(None, 7) for line in os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()]
    paths = {os.path.realpath(row[7]) for row in rows if len(row) == 8 and row[7].startswith(os.sep)}
    return set(filter(os.path.exists, paths))


def _nearest_folder(path: str) -> str:
    path = os.path.realpath(path)
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path


def _is_outside_overlay(sandbox: Sandbox, folder: str) -> bool:
    return any(is_within(folder, each) for each in (*sandbox.writable, *_KERNEL_FOLDERS, *_SERVICE_FOLDERS))


def _is_mapped(kind: str, owner: int) -> bool:
    ranges = [map(int, line.split()) for line in Path(f"/proc/self/{kind}_map").read_text().splitlines()]
    return any(first <= owner < first + count for first, _, count in ranges)


def _is_public(status: os.stat_result) -> bool:
    """Like /tmp, where what a user changes is their own."""
    return bool(status.st_mode & stat.S_ISVTX)


def _can_add_to(path: str) -> bool:
    return os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)


def _is_read_only(path: str) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)
