"""An unknown storage that the program overwrites piece by piece is known once the last piece is."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_fake._torch.dispatcher import DisableTorchFunction, real_kernels
from torch_fake.engine.arguments import Args, Kwargs
from torch_fake.engine.cache.table import Plan
from torch_fake.engine.parts.values import Value
from torch_fake.engine.tensors.tensor import FakeTensor

MAX_PATCHED_BYTES = 1 << 20
PATCHING_OPS = {"fill_", "zero_", "copy_"}


class _Pieces(NamedTuple):
    """Kept in the storage's memo, so any other write drops it."""

    value: Value  # with zeros where nothing is written yet
    unwritten: Tensor  # a flag for each byte
    missing: int


def _no_pieces(nbytes: int) -> _Pieces:
    zeros = Value(nbytes, torch.uint8)
    with real_kernels(), DisableTorchFunction():
        zeros.data = torch.zeros((), dtype=torch.uint8)
        return _Pieces(zeros, torch.ones(nbytes, dtype=torch.bool), nbytes)


def _is_known_piece(args: Args) -> bool:
    target, nbytes = args[0], args[0]._contents.nbytes
    if type(nbytes) is not int or nbytes > MAX_PATCHED_BYTES or target._meta.dense_nbytes == nbytes:
        return False
    sources = [source for source in args[1:] if isinstance(source, FakeTensor)]
    return type(target.storage_offset()) is int and all(source._contents.value is not None for source in sources)


def _with_piece(pieces: _Pieces, target: FakeTensor, value: Value) -> _Pieces:
    meta, size = target._meta, target._meta.dtype.itemsize
    shape = [count if step else min(count, 1) for count, step in zip(meta.shape, meta.stride, strict=True)]
    strides, offset = [step * size for step in meta.stride], target.storage_offset() * size
    with real_kernels(), DisableTorchFunction():
        flags = pieces.unwritten.as_strided((*shape, size), (*strides, 1), offset)
        count = pieces.missing - int(flags.sum())
        flags.zero_()
        # Windows that overlap count a byte twice.
        return _Pieces(value, pieces.unwritten, count if count > 0 else int(pieces.unwritten.sum()))


def piece_by_piece(record: Plan) -> Plan:
    def run(args: Args, kwargs: Kwargs) -> Any:
        contents = args[0]._contents
        if contents.value is not None or not _is_known_piece(args):
            return record(args, kwargs)
        pieces = (contents.memo or {}).get(_Pieces) or _no_pieces(contents.nbytes)
        try:
            contents.value = pieces.value
            result = record(args, kwargs)
        finally:
            value, contents.value = contents.value, None
        if value is not None:
            pieces = _with_piece(pieces, args[0], value)
            contents.value, contents.memo = (None, {_Pieces: pieces}) if pieces.missing else (value, None)
        return result

    return run
