"""`torch.load` in a mode. torch still checks the arguments and unpickles; the storages that it gets are fake."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
import sys
import threading
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import torch

from torch_fake._torch.serialization import (
    forget_sparse_tensors_to_validate,
    internals,
    make_unpickler,
    restricted_unpickler,
    typed_storage,
)
from torch_fake.cuda.machine import current_machine
from torch_fake.engine.parts.devices import CPU, META
from torch_fake.engine.parts.metadata import metadata_like
from torch_fake.engine.pickling import LOADED, REBUILDERS, transfer
from torch_fake.engine.tensors.creation import allocate_bytes
from torch_fake.engine.tensors.storage import FakeStorage
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.integrations.checkpoints.sources import Source, kind_of_file, name_of, read_at
from torch_fake.patching import patch

_COUNT_BYTES = 8  # in the legacy format, each storage's data follows its number of elements


class _Opened(threading.local):
    file: Any = None  # torch's archive reader does not say which file it reads


_opened = _Opened()


@patch(restricted_unpickler, "_get_user_allowed_globals", why="saved fakes must load under weights_only")
def _allow_saved_fakes(original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    return original() | {f"{rebuild.__module__}.{rebuild.__name__}": rebuild for rebuild in REBUILDERS}


@patch("torch._utils", "set_tensor_metadata", why="it sets the conj and neg bits with no dispatch")
def _set_conj_and_neg(original: Callable[..., None], tensor: torch.Tensor, metadata: Any) -> None:
    original(tensor, metadata)
    if isinstance(tensor, FakeTensor):
        tensor._meta = metadata_like(tensor.fake_mode, tensor, tensor.device, tensor.is_inference())


@patch(torch, "load", why="a private mmap fails where the file is larger than memory")
def _load_unmapped(original: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("mmap") and isinstance(f, (str, os.PathLike)) and zipfile.is_zipfile(f):
        kwargs["mmap"] = False
    return original(f, *args, **kwargs)


def _place(map_location: Any, nbytes: int, location: str) -> FakeStorage:
    """As in a real load, a storage starts on the CPU, and `map_location` moves it."""
    engine = current_machine().engine
    placed = allocate_bytes(engine, LOADED, nbytes, META if location == "meta" else CPU).untyped_storage()
    if location != "meta":
        placed = internals._get_restore_location(map_location)(placed, location)
    if not isinstance(placed, FakeStorage):
        placed = allocate_bytes(engine, LOADED, nbytes, engine.resolve_device(placed.device)).untyped_storage()
    placed.contents.origin = LOADED
    return placed


class _Storages:
    """The storages of one checkpoint, by key. `learn(key, dtype, storage)` hears of each new one."""

    def __init__(self, map_location: Any, learn: Callable[[str, torch.dtype, FakeStorage], object]) -> None:
        self.map_location, self.learn = map_location, learn
        self.by_key: dict[str, tuple[torch.dtype, FakeStorage]] = {}

    def unpickle(self, file: IO[bytes], pickle_module: Any, options: dict[str, Any]) -> Any:
        state = internals._serialization_tls  # wrapper subclasses look here for their device
        outer = transfer.place_storage, state.map_location
        transfer.place_storage, state.map_location = functools.partial(_place, self.map_location), self.map_location
        try:
            return make_unpickler(pickle_module, file, options, self._load).load()
        finally:
            transfer.place_storage, state.map_location = outer
            forget_sparse_tensors_to_validate()

    def _load(self, saved: tuple[Any, ...]) -> Any:
        if saved[0] in ("module", b"module"):  # the legacy format keeps a module's source beside its class
            return saved[1]
        _, kind, key, location, count, *view = saved
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        if any(view):
            raise RuntimeError("this checkpoint has views of storages, from before torch 0.4. Load and save it again.")
        if key not in self.by_key or not count:
            storage = _place(self.map_location, count * dtype.itemsize, os.fsdecode(location))
            self.by_key[key] = dtype, storage
            self.learn(key, dtype, storage)
        return typed_storage(self.by_key[key][1], dtype)


@patch(internals, "_open_zipfile_reader", why="values are read lazily, and errors name the file")
@contextlib.contextmanager
def _open_archive(original: Any, file: Any) -> Iterator[Any]:
    try:
        opener = original(file)
    except (RuntimeError, OSError, ValueError) as error:
        is_whole = zipfile.is_zipfile(file)
        cause = "a zip archive that torch.save did not write" if is_whole else "truncated: its zip directory is missing"
        raise RuntimeError(f"torch.load: {name_of(file)} is {cause}.") from error
    outer, _opened.file = _opened.file, file
    try:
        with opener as archive:
            yield archive
    finally:
        _opened.file = outer


@patch(internals, "_load", why="it would read every storage into memory")
def _load_archive(
    original: Any, archive: Any, map_location: Any, pickle_module: Any, pickle_file: str = "data.pkl", **options: Any
) -> Any:
    options = {name: value for name, value in options.items() if name not in ("overall_storage", "weights_only")}
    file, order = _opened.file, archive.get_record("byteorder") if archive.has_record("byteorder") else b"little"
    source, stored = Source(file), functools.cache(lambda: _is_uncompressed(file))

    def learn(key: str, dtype: torch.dtype, storage: FakeStorage) -> None:
        record = f"data/{key}"
        if not archive.has_record(record) or archive.get_record_size(record) < storage.nbytes():
            raise RuntimeError(f"torch.load: {name_of(file)} is damaged: the data of {record} is missing.")
        if storage.device != META and order.decode() == sys.byteorder:
            value = source.value(
                dtype,
                storage.nbytes(),
                lambda: archive.get_record(record)[: storage.nbytes()],
                lambda: archive.get_record_offset(record) if stored() else None,
            )
            storage.contents.learn(value)

    pickled = io.BytesIO(archive.get_record(pickle_file))
    return _Storages(map_location, learn).unpickle(pickled, pickle_module, options)


def _is_uncompressed(file: IO[bytes]) -> bool:
    """And the archive is the whole file, so that its offsets are the file's."""
    if read_at(file, 0, 4) != b"PK\x03\x04" or not zipfile.is_zipfile(file):
        return False
    records = zipfile.ZipFile(file).infolist()
    return records[0].header_offset == 0 and all(record.compress_type == zipfile.ZIP_STORED for record in records)


@patch(internals, "_legacy_load", why="it would read every storage into memory")
def _load_legacy(original: Any, file: IO[bytes], map_location: Any, pickle_module: Any, **options: Any) -> Any:
    _require_legacy_start(file)
    with contextlib.suppress(EOFError):  # newer versions of torch refuse this format under weights_only
        original(io.BytesIO(), map_location, pickle_module, **options)
    storages = _Storages(map_location, lambda *_: None)
    try:
        _magic, _version, system = (pickle_module.load(file, **options) for _ in range(3))
        result = storages.unpickle(file, pickle_module, options)
        keys = pickle_module.load(file, **options)
    except Exception as error:
        if isinstance(error, EOFError) or not file.read(1):
            raise EOFError(f"torch.load: {name_of(file)} is truncated: it ends inside its list of tensors.") from error
        raise
    is_native = system["little_endian"] and sys.byteorder == "little"
    _learn_legacy_values(file, [storages.by_key[key] for key in keys], is_native)
    return result


def _require_legacy_start(file: IO[bytes]) -> None:
    place, start = file.tell(), file.read(64)
    file.seek(place)
    protocols = range(pickle.HIGHEST_PROTOCOL + 1)
    if not start.startswith(tuple(pickle.dumps(internals.MAGIC_NUMBER, protocol) for protocol in protocols)):
        message = f"torch.load: {name_of(file)} is {kind_of_file(start)}, not a checkpoint that torch.save wrote."
        raise RuntimeError(message) if start else EOFError(message)


def _learn_legacy_values(file: IO[bytes], storages: list[tuple[torch.dtype, FakeStorage]], is_native: bool) -> None:
    source, place = Source(file), file.tell()
    for dtype, storage in storages:
        start, nbytes = place + _COUNT_BYTES, storage.nbytes()
        place = start + nbytes
        if not read_at(file, place - 1, 1):
            raise RuntimeError(f"torch.load: {name_of(file)} is truncated: it ends inside a tensor's data.")
        if is_native and storage.device != META:
            read = functools.partial(read_at, file, start, nbytes)
            storage.contents.learn(source.value(dtype, nbytes, read, functools.partial(int, start)))
    file.seek(place)
