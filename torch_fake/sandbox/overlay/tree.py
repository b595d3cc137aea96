"""A union of two trees: the real one, which is only read, under a scratch one, which takes every change.

The script's own paths are *virtual*. `/data/model.pt` is at `SCRATCH/files/data/model.pt` once it has been written.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
import threading

from torch_fake.sandbox.overlay.moves import Moves
from torch_fake.sandbox.policy import SHARED_MEMORY, Sandbox, is_within

_SYSTEM = ("/dev", "/proc", "/sys")
_MAX_LINKS = 40
_MAX_REMEMBERED = 1 << 16


def failure(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


class Overlay:
    """Methods other than `resolve` take resolved paths. All must run with redirection off, holding `lock`."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.top, self.writable = sandbox.top, sandbox.writable
        self.lock = threading.RLock()
        self.is_untouched = True  # and not shared with another process
        self.removed: set[str] = set()  # real paths that the run has renamed or deleted
        self.open_folders: dict[tuple[int, int], str] = {}  # by device and inode, for calls that take a descriptor
        self._moves = Moves(sandbox.moves)
        self._resolved_folders: dict[str, str] = {}

    def catch_up(self) -> None:
        """Take in the renames and deletions of the run's processes."""
        if not self.is_untouched and (reals := self._moves.catch_up()):
            self.removed.update(filter(None, reals))
            self._resolved_folders.clear()

    def resolve(self, path: str, *, follow: bool = True) -> str:
        """The absolute virtual path with no links in it. Its last part is followed only if `follow`."""
        if not path:
            raise failure(errno.ENOENT, path)
        path = self.virtual(path if os.path.isabs(path) else os.path.join(os.getcwd(), path))
        return self._resolve(path, follow, 0)

    def _resolve(self, path: str, follow: bool, links: int) -> str:
        folder, name = os.path.split(path)
        if folder == path:
            return os.sep
        if (parent := self._resolved_folders.get(folder)) is None:
            if len(self._resolved_folders) > _MAX_REMEMBERED:
                self._resolved_folders.clear()
            parent = self._resolved_folders[folder] = self._resolve(folder, True, links)
        if name in ("", os.curdir):
            return parent
        if name == os.pardir:
            if not self.is_folder(parent):
                raise failure(errno.ENOTDIR, path)
            return os.path.dirname(parent)
        path = os.path.join(parent, name)
        if not follow or _is_system(path) or not os.path.islink(actual := self.locate(path)):
            return path
        if links > _MAX_LINKS:
            raise failure(errno.ELOOP, path)
        return self._resolve(self.virtual(os.path.join(parent, os.readlink(actual))), True, links + 1)

    def virtual(self, path: str) -> str:
        """Undoes `locate`, for paths that come back from native code."""
        return (path[len(self.top) :] or os.sep) if is_within(path, self.top) else path

    def is_direct(self, path: str) -> bool:
        return _is_system(path) or any(is_within(path, folder) for folder in self.writable)

    def upper(self, path: str) -> str:
        return self.top + path

    def lower(self, path: str) -> str | None:
        """The real file behind a virtual path, if there is one."""
        real, _ = self._moves.look_up(path)
        return real if real and os.path.lexists(real) else None

    def locate(self, path: str) -> str:
        """Where to read it. Nothing is there if the script should not find it."""
        if self.is_direct(path):
            return path
        upper, lower = self.upper(path), self.lower(path)
        return lower if lower and (os.path.isdir(lower) or not os.path.lexists(upper)) else upper

    def exists(self, path: str) -> bool:
        return os.path.lexists(self.locate(path))

    def is_folder(self, path: str) -> bool:
        return stat.S_ISDIR(os.lstat(self.locate(path)).st_mode)

    def is_merged(self, path: str) -> bool:
        """Whether listing this folder takes more than listing the real one."""
        if self.is_direct(path):
            return False
        real, changed = self._moves.look_up(path)
        return real != path or bool(changed) or os.path.lexists(self.upper(path))

    def names_in(self, path: str) -> list[str]:
        names = os.listdir(self.locate(path))
        if not self.is_merged(path):
            return names
        names += os.listdir(self.upper(path)) if os.path.isdir(self.upper(path)) else []
        moved = list(self._moves.look_up(path)[1])
        gone = {name for name in moved if not self.exists(os.path.join(path, name))}
        return [name for name in dict.fromkeys(names + moved) if name not in gone]

    def for_creating(self, path: str) -> str:
        """Where to make something new."""
        if self.exists(path):
            raise failure(errno.EEXIST, path)
        return self.for_writing(path, keep=False)

    def for_writing(self, path: str, *, keep: bool) -> str:
        """Where to change it, or make it. `keep` copies the real contents up."""
        if self.is_direct(path):
            return path
        upper, lower = self.upper(path), self.lower(path)
        if os.path.lexists(upper):
            return upper
        kind = None if lower is None else stat.S_IFMT(os.lstat(lower).st_mode)
        if lower and kind not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return lower  # a pipe or socket has no contents to lose
        self._make_room(path)
        if lower and kind == stat.S_IFDIR:
            os.mkdir(upper)
        elif lower and keep:
            shutil.copy2(lower, upper, follow_symlinks=False)
        return upper

    def _make_room(self, path: str) -> None:
        parent = os.path.dirname(path)
        if not self.is_folder(parent):
            raise failure(errno.ENOTDIR, path)
        os.makedirs(self.upper(parent), exist_ok=True)
        self.is_untouched = False
        self._resolved_folders.clear()

    def remove(self, path: str, *, folder: bool) -> None:
        if self.is_direct(path):
            self._resolved_folders.clear()
            return os.rmdir(path) if folder else os.unlink(path)
        if self.is_folder(path) != folder:
            raise failure(errno.ENOTDIR if folder else errno.EISDIR, path)
        if folder and self.names_in(path):
            raise failure(errno.ENOTEMPTY, path)
        if os.path.lexists(self.upper(path)):
            (os.rmdir if folder else os.unlink)(self.upper(path))
        self._move(path, None)

    def _move(self, path: str, new_path: str | None) -> None:
        """Of its real layer, and of real files that have been moved into it."""
        lower = self.lower(path)
        if lower is not None or self._moves.look_up(path)[1]:
            self._moves.record(path, lower, new_path)
        self.is_untouched = False
        self._resolved_folders.clear()
        self.catch_up()

    def rename(self, source: str, target: str) -> None:
        """Real files are not copied, however large: only their new name is noted."""
        is_folder = self.is_folder(source)
        if source == target:
            return
        if is_within(target, source):
            raise failure(errno.EINVAL, source)
        if self.is_direct(target):
            return self._rename_out(source, target)
        self._make_room(target)
        if self.exists(target):
            self.remove(target, folder=is_folder)
        if self.is_direct(source):
            shutil.move(source, self.upper(target))
            return
        if os.path.lexists(self.upper(source)):
            _replace(self.upper(source), self.upper(target))
        self._move(source, target)

    def _rename_out(self, source: str, target: str) -> None:
        if self.is_folder(source) and not self.is_direct(source) and self.lower(source):
            raise failure(errno.EXDEV, source)  # `shutil.move` then copies it
        _replace(self.for_writing(source, keep=True), target)
        if not self.is_direct(source):
            self._move(source, None)


def _is_system(path: str) -> bool:
    return (
        path.startswith(_SYSTEM) and any(is_within(path, at) for at in _SYSTEM) and not is_within(path, SHARED_MEMORY)
    )


def _replace(source: str, target: str) -> None:
    """The scratch folder may be on another disk."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        if os.path.lexists(target):
            (os.rmdir if os.path.isdir(source) else os.unlink)(target)
        shutil.move(source, target)
