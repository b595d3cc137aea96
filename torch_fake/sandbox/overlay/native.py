"""Libraries that open files from C, C++ or Rust, past Python's `open`. Each gets the path where the file really is."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from torch_fake.engine.patches import when_imported
from torch_fake.sandbox.overlay.redirection import Translating, is_path, redirects, resolve, to_read, to_write

# Takes the path, and the call's other arguments.
Translation = Callable[[Any, tuple[Any, ...], dict[str, Any]], str]


def _reads(path: Any, *call: Any) -> str:
    return to_read(path)


def _writes(path: Any, *call: Any) -> str:
    return to_write(path)


def _updates(path: Any, *call: Any) -> str:
    return to_write(path, keep=True)


def _by_mode(path: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    mode = str(args[0] if args else kwargs.get("mode", "r"))
    return to_read(path) if mode in ("r", "rb") else to_write(path, keep=mode not in ("w", "wb"))


def _maps(path: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    return to_write(path, keep=True) if (args[0] if args else kwargs.get("shared")) else to_read(path)


def _opens_sqlite(path: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    name = os.fsdecode(path)
    if not (kwargs.get("uri") and name.startswith("file:")):
        return name if name in ("", ":memory:") else _copy_database(name)
    _, _, file, options, _ = urlsplit(name)
    if file in ("", ":memory:") or "mode=memory" in options:
        return name
    actual = to_read(unquote(file)) if "mode=ro" in options else _copy_database(unquote(file))
    return f"file:{quote(actual)}?{options}"


def _copy_database(name: str) -> str:
    for log in (f"{name}-wal", f"{name}-journal"):
        if os.path.exists(log):
            to_write(log, keep=True)
    return to_write(name, keep=True)


def _opens_lmdb(path: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    if kwargs.get("readonly"):
        kwargs["lock"] = False  # a reader would write its lock file
        return to_read(path)
    with Translating(path) as overlay:
        data = os.path.join(resolve(overlay, path), "data.mdb")
        if overlay.exists(data):
            overlay.for_writing(data, keep=True)
    return to_write(path, keep=True)


class _Use(NamedTuple):
    function: str  # its name in the module, or `Class.method`
    position: int
    keyword: str
    translate: Translation


_SAFETENSORS = [_Use("serialize_file", 1, "filename", _writes), _Use("safe_open", 0, "filename", _reads)]
_SQLITE = [_Use("connect", 0, "database", _opens_sqlite)]
_USES = {
    "torch": [
        _Use("_C.PyTorchFileWriter.__init__", 1, "", _writes),
        _Use("_C.PyTorchFileReader.__init__", 1, "", _reads),
        _Use("_C.ScriptModule.save", 1, "filename", _writes),
        _Use("_C.ScriptFunction.save", 1, "filename", _writes),
        _Use("_C.import_ir_module", 1, "", _reads),
        _Use("_C._autograd._ProfilerResult.save", 1, "", _writes),
        _Use("UntypedStorage.from_file", 0, "filename", _maps),
        _Use("from_file", 0, "filename", _maps),
    ],
    "safetensors": _SAFETENSORS,
    "safetensors.torch": _SAFETENSORS,
    "safetensors.numpy": _SAFETENSORS,
    "tokenizers": [
        _Use("Tokenizer.save", 1, "path", _writes),
        _Use("Tokenizer.from_file", 0, "path", _reads),
        _Use("models.Model.save", 1, "folder", _updates),
    ],
    "sentencepiece": [_Use("SentencePieceProcessor.LoadFromFile", 1, "arg", _reads)],
    "sqlite3": _SQLITE,
    "sqlite3.dbapi2": _SQLITE,
    "h5py": [_Use("File.__init__", 1, "name", _by_mode)],
    "lmdb": [_Use("open", 0, "path", _opens_lmdb)],
    "cv2": [
        _Use("imwrite", 0, "filename", _writes),
        _Use("imread", 0, "filename", _reads),
        _Use("VideoWriter", 0, "filename", _writes),
    ],
    "pyarrow": [_Use("memory_map", 0, "path", _by_mode), _Use("OSFile", 0, "path", _by_mode)],
    "pyarrow.parquet.core": [
        _Use("ParquetWriter.__init__", 1, "where", _writes),
        _Use("ParquetFile.__init__", 1, "source", _reads),
        _Use("ParquetDataset.__init__", 1, "path_or_paths", _reads),
    ],
    "torchvision.io.image": [
        _Use("write_file", 0, "filename", _writes),
        _Use("read_file", 0, "path", _reads),
    ],
}


def _call(use: _Use, original: Any, *args: Any, **kwargs: Any) -> Any:
    before, after = args[: use.position], args[use.position + 1 :]
    if len(args) > use.position and is_path(args[use.position]):
        args = (*before, use.translate(args[use.position], after, kwargs), *after)
    elif is_path(kwargs.get(use.keyword)):
        kwargs[use.keyword] = use.translate(kwargs[use.keyword], after, kwargs)
    return original(*args, **kwargs)


def _adapt(uses: list[_Use], module: ModuleType) -> None:
    for use in uses:
        *owners, name = use.function.split(".")
        owner = functools.reduce(lambda outer, inner: getattr(outer, inner, None), owners, module)  # type: ignore[arg-type, return-value]
        if owner is not None:
            redirects(owner, name, if_absent="skip")(functools.partial(_call, use))


for _name, _uses in _USES.items():
    when_imported(_name)(functools.partial(_adapt, _uses))
