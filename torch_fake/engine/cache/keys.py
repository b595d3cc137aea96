"""Cache keys: one flat tuple of the operator, torch's global state and every argument's metadata."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Generator, SymBool, SymFloat, SymInt
from torch import device as Device  # bound now: inside a mode, torch.device is a proxy

from torch_fake.engine.operators import Operator
from torch_fake.engine.parts.devices import BARE_CUDA
from torch_fake.engine.tensors.tensor import FakeTensor

if TYPE_CHECKING:
    from torch_fake.engine.dispatch import Engine

# Marks a key that must not be stored. Real tensors and other subclasses leave it too, so they always miss.
UNKEYABLE = object()

_TRUE, _FALSE, _END, _SMALL_POSITIVE, _SMALL_NEGATIVE, _NAN = (object() for _ in range(6))
_SELF_DESCRIBING = {type(None), str, torch.dtype, torch.layout, torch.memory_format, torch.qscheme}
_SYMBOLIC = {SymInt, SymFloat, SymBool}
_FITS_EVERY_DTYPE = 127.0


def extend_key(key: list[Any], values: Iterable[Any], op: Operator, engine: Engine) -> None:
    for value in values:
        kind = type(value)
        if kind is FakeTensor:
            key.append(value._meta)
        elif kind is int or kind in _SELF_DESCRIBING:
            key.append(value)
        elif kind is list or kind is tuple:
            key.append(list)
            extend_key(key, value, op, engine)
            key.append(_END)
        elif kind is bool:
            key.append(_TRUE if value else _FALSE)
        elif kind is float:
            if op.ignores_float_values and value and -_FITS_EVERY_DTYPE <= value <= _FITS_EVERY_DTYPE:
                key.append(_SMALL_POSITIVE if value > 0 else _SMALL_NEGATIVE)
            else:
                key.append((value,) if value == value else _NAN)
        elif kind is Device:
            key.append((value, engine.thread.gpu) if value == BARE_CUDA else value)
        else:
            _extend_with_rare(key, value, op, engine)


def _extend_with_rare(key: list[Any], value: Any, op: Operator, engine: Engine) -> None:
    kind = type(value)
    if kind in _SYMBOLIC and not value.node.is_nested_int():
        key.append((kind, value.node._expr, value.node.shape_env))
    elif kind is complex:
        key.append((kind, repr(value)))
    elif isinstance(value, Generator):
        key.append((Generator, value.device))
    elif isinstance(value, FakeTensor) and value._own_handler is None:
        key.append(value._meta)
    elif isinstance(value, (list, tuple)):
        extend_key(key, [list(value)], op, engine)
    else:
        key.append(UNKEYABLE)
