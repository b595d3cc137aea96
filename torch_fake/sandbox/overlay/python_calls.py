"""`open` and the functions of `os`, on which `pathlib`, `shutil`, `glob` and the rest of Python are built."""

from __future__ import annotations

import builtins
import errno
import fcntl
import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from types import BuiltinFunctionType, ModuleType
from typing import Any

from torch_fake.patching import ways
from torch_fake.patching.activation import this_thread
from torch_fake.patching.interrupts import Undo
from torch_fake.sandbox.overlay.redirection import Translating, folder_of, is_path, redirects, resolve
from torch_fake.sandbox.overlay.tree import Overlay, failure

_CHANGES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_TMPFILE = getattr(os, "O_TMPFILE", 0)


@redirects(os, "open")
def _open_descriptor(original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    is_exclusive = bool(flags & os.O_CREAT and flags & os.O_EXCL)
    with Translating(path) as overlay:
        virtual = resolve(overlay, path, dir_fd, follow=not (flags & os.O_NOFOLLOW or is_exclusive))
        exists = overlay.exists(virtual)
        if is_exclusive:
            actual = overlay.for_creating(virtual)
        elif flags & (_CHANGES if exists else os.O_CREAT):
            actual = overlay.for_writing(virtual, keep=not flags & os.O_TRUNC)
            flags |= 0 if _TMPFILE and flags & _TMPFILE == _TMPFILE else os.O_CREAT
        else:
            actual = overlay.locate(virtual)
    try:
        descriptor = original(actual, flags, mode)  # not under the lock, since opening a pipe waits
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    if stat.S_ISDIR((status := os.fstat(descriptor)).st_mode):
        overlay.open_folders[status.st_dev, status.st_ino] = virtual
    return descriptor


def _opener(path: Any, flags: int) -> int:
    return os.open(path, flags, 0o666)


@redirects(builtins, "open")
@redirects(io, "open")
def _open(original: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
    """Through an opener, so that the file's `name` is the script's own path."""
    if is_path(file) and len(args) < 7 and kwargs.get("opener") is None:
        kwargs["opener"] = _opener
    return original(file, *args, **kwargs)


@redirects(io, "FileIO", way=ways.value)
def _file_class(original: Any) -> type:
    class StandsForOriginal(type(original)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) if cls is FileIO else super().__instancecheck__(instance)

    class FileIO(original, metaclass=StandsForOriginal):
        def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> None:
            super().__init__(file, mode, closefd, opener or (_opener if is_path(file) else None))

    return FileIO


def _follows(original: Any, options: dict[str, Any]) -> bool:
    return options.get("follow_symlinks", original.__name__ not in ("lstat", "readlink", "lchown", "lchmod"))


@redirects(os, "stat", "lstat", "access", "readlink", "statvfs", "pathconf")
@redirects(os, "getxattr", "listxattr", if_absent="skip")
def _inspect(original: Any, path: Any = None, *args: Any, **options: Any) -> Any:
    if this_thread.overlay.is_untouched or not is_path(path):  # type: ignore[union-attr]
        return original(path, *args, **options)
    with Translating(path) as overlay:
        if not os.fspath(path):
            return original(path, *args, **options)
        virtual = resolve(overlay, path, options.pop("dir_fd", None), follow=_follows(original, options))
        return original(_typed_like(path, overlay.locate(virtual)), *args, **options)


def _typed_like(path: Any, text: str) -> Any:
    return os.fsencode(text) if is_path(path) and isinstance(os.fspath(path), bytes) else text


@redirects(os, "chmod", "chown", "lchown", "utime", "truncate")
@redirects(os, "lchmod", "chflags", "setxattr", "removexattr", if_absent="skip")
def _alter(original: Any, path: Any, *args: Any, **options: Any) -> Any:
    with Translating(path) as overlay:
        if is_path(path):
            virtual = resolve(overlay, path, options.pop("dir_fd", None), follow=_follows(original, options))
        elif not (virtual := _real_file_behind(overlay, path)):
            return original(path, *args, **options)
        os.lstat(overlay.locate(virtual))
        return original(overlay.for_writing(virtual, keep=True), *args, **options)


@redirects(os, "fchmod", "fchown")
def _alter_open_file(original: Any, fd: int, *args: Any, **options: Any) -> None:
    getattr(os, original.__name__.removeprefix("f"))(fd, *args, **options)


def _real_file_behind(overlay: Overlay, descriptor: int) -> str:
    """A file that is open only for reading has not been copied up, and can still be altered through its descriptor."""
    if sys.platform == "darwin":
        path = os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    else:
        path = os.readlink(f"/proc/self/fd/{descriptor}")
    return path if os.path.lexists(path) and not overlay.is_direct(path) else ""


@redirects(os, "mkdir", "mkfifo", "mknod")
def _create(original: Any, path: Any, *args: Any, dir_fd: int | None = None, **options: Any) -> None:
    with Translating(path) as overlay:
        original(overlay.for_creating(resolve(overlay, path, dir_fd, follow=False)), *args, **options)


@redirects(os, "symlink")
def _symlink(original: Any, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: Any = None) -> None:
    with Translating(dst) as overlay:
        original(src, overlay.for_creating(resolve(overlay, dst, dir_fd, follow=False)), target_is_directory)


@redirects(os, "link")
def _link(original: Any, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, **options: Any) -> None:
    with Translating(src, dst) as overlay:
        target = overlay.for_creating(resolve(overlay, dst, dst_dir_fd, follow=False))
        source = resolve(overlay, src, src_dir_fd, follow=_follows(original, options))
        source = overlay.for_writing(source, keep=True)  # a link to the real file would write through
        try:
            original(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:  # which is the scratch folder's fault, and not the script's
                raise
            shutil.copy2(source, target)


@redirects(os, "unlink", "remove", "rmdir")
def _remove(original: Any, path: Any, *, dir_fd: int | None = None) -> None:
    with Translating(path) as overlay:
        overlay.remove(resolve(overlay, path, dir_fd, follow=False), folder=original.__name__ == "rmdir")


@redirects(os, "rename", "replace")
def _rename(original: Any, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
    with Translating(src, dst) as overlay:
        source = resolve(overlay, src, src_dir_fd, follow=False)
        overlay.rename(source, resolve(overlay, dst, dst_dir_fd, follow=False))


@redirects(os, "chdir")
def _change_folder(original: Any, path: Any) -> None:
    with Translating(path) as overlay:
        virtual = resolve(overlay, path) if is_path(path) else folder_of(overlay, path)
        if virtual is None:
            return original(path)
        if not overlay.is_folder(virtual):
            raise failure(errno.ENOTDIR, virtual)
        is_real = overlay.locate(virtual) == virtual
        original(virtual if is_real else overlay.for_writing(virtual, keep=True))


@redirects(os, "getcwd", "getcwdb")
def _current_folder(original: Any) -> Any:
    actual = original()
    return _typed_like(actual, this_thread.overlay.virtual(os.fsdecode(actual)))  # type: ignore[union-attr]


def _folder(overlay: Overlay, path: Any) -> str | None:
    """The virtual folder to list, or None if the real call gives the right answer."""
    if overlay.is_untouched:
        return None
    if isinstance(path, int):
        return folder_of(overlay, path)
    path = os.curdir if path is None else path
    virtual = resolve(overlay, path)
    return virtual if overlay.is_merged(virtual) or virtual != os.path.realpath(os.fsdecode(path)) else None


@redirects(os, "listdir")
def _list_names(original: Any, path: Any = None) -> list[Any]:
    with Translating(path) as overlay:
        folder = _folder(overlay, path)
        return original(path) if folder is None else [_typed_like(path, name) for name in overlay.names_in(folder)]


@redirects(os, "scandir")
def _list_entries(original: Any, path: Any = None) -> Any:
    with Translating(path) as overlay:
        folder = _folder(overlay, path)
        if folder is None:
            return original(path)
        names = overlay.names_in(folder)
    prefix = "" if isinstance(path, int) else os.curdir if path is None else path
    return _Entries(_Entry(prefix, _typed_like(path, name), os.path.join(folder, name)) for name in names)


class _Entry:
    """An `os.DirEntry`, which Python code cannot make."""

    def __init__(self, prefix: Any, name: Any, virtual: str) -> None:
        self.name, self.path, self._virtual = name, os.path.join(prefix, name), virtual

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._virtual, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._virtual)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._virtual) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._virtual) and (follow_symlinks or not self.is_symlink())


class _Entries:
    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *error: object) -> None:
        self._entries = iter(())

    __enter__, __exit__ = __iter__, close


# The standard library keeps some of these functions under other names, from before they were replaced.
def _by_name(function: Any) -> Any:
    home = os if function.__module__ == os.name else builtins
    return lambda *args, **kwargs: getattr(home, function.__name__)(*args, **kwargs)


redirects("tarfile", "bltn_open")(_open)
redirects("bz2", "_builtin_open")(_open)
redirects("tokenize", "_builtin_open")(_open)


def _is_file_function(value: object) -> bool:
    return isinstance(value, BuiltinFunctionType) and value.__module__ in (os.name, "io", "_io")


@redirects("pathlib", way=ways.once)
@redirects("glob", way=ways.once)
def _redirect_class_attributes(module: ModuleType) -> None:
    """Python 3.10 has them in `pathlib._NormalAccessor`, and 3.13 in `glob._StringGlobber`."""
    for owner in filter(None, (getattr(module, name, None) for name in ("_NormalAccessor", "_StringGlobber"))):
        for name in vars(owner):
            if _is_file_function(function := getattr(owner, name)):
                redirects(owner, name, way=ways.value)(lambda _, kept=function: staticmethod(_by_name(kept)))


@redirects(tempfile, "_TemporaryFileCloser", way=ways.custom)
def _redirect_default_unlink(undo: list[Undo]) -> None:
    for method in vars(tempfile._TemporaryFileCloser).values():  # type: ignore[attr-defined]
        if kept := getattr(method, "__defaults__", None):
            undo.append(lambda method=method, kept=kept: setattr(method, "__defaults__", kept))  # type: ignore[misc]
            method.__defaults__ = tuple(_by_name(each) if _is_file_function(each) else each for each in kept)
