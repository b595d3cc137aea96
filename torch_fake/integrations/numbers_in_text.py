"""JSON and YAML have no `?`, so an unknown number is written as NaN, and is unknown again when they read it back."""

from __future__ import annotations

import json
import math
from types import ModuleType
from typing import Any

from torch_fake.engine.patches import replaces, when_imported
from torch_fake.engine.unknown_numbers import UnknownNumber, current_assumptions, is_marked
from torch_fake.engine.unknowns.non_finite import NAN

_ONLY_LOGGED = "a NaN written for an unknown number is read back by `json` or `yaml`, if at all"


def _written(number: Any) -> float:
    assumptions = current_assumptions()
    if type(number) is UnknownNumber and assumptions.covers_line():
        return number.kind(number)
    assumptions.has_written_nan = True
    assumptions.note(_ONLY_LOGGED)
    return math.nan


def _read_back(value: Any) -> Any:
    """Once an unknown number has been written as NaN, any NaN in such text may be one, or may be a true NaN."""
    is_suspect = type(value) is float and value != value and current_assumptions().has_written_nan
    return UnknownNumber(float, "a NaN in text, which is how unknown numbers are written", NAN) if is_suspect else value


@replaces(json.encoder, "c_make_encoder")
def _encode_json_natively(original: Any, markers: Any, default: Any, *rest: Any) -> Any:
    """C takes an unknown number for an object that JSON has no form for."""
    return original(markers, lambda x: _written(x) if type(x) is UnknownNumber else default(x), *rest)


@replaces(json.encoder, "_make_iterencode")
def _encode_json(original: Any, markers: Any, default: Any, encoder: Any, indent: Any, write: Any, *rest: Any) -> Any:
    """The encoder in Python would ask the number for its digits."""

    def write_float(number: Any) -> str:
        return write(float(_written(number)) if is_marked(number) else number)

    def write_int(number: Any) -> str:
        return write_float(number) if is_marked(number) else int.__repr__(number)

    return original(markers, default, encoder, indent, write_float, *rest, _intstr=write_int)


@replaces(json.JSONDecoder, "raw_decode")
def _decode_json(original: Any, decoder: Any, s: str, idx: int = 0) -> Any:
    """A number that went out unknown comes back unknown."""
    value, end = original(decoder, s, idx)
    if current_assumptions().has_written_nan and "NaN" in s:
        value = _with_unknowns_back(value)
    return value, end


def _with_unknowns_back(value: Any) -> Any:
    """In place, since hooks may have chosen the containers."""
    inner = value if isinstance(value, (list, dict)) else getattr(value, "__dict__", None)
    if not isinstance(inner, (list, dict)):
        return _read_back(value)
    for key in range(len(inner)) if isinstance(inner, list) else list(inner):
        inner[key] = _with_unknowns_back(inner[key])
    return value


@when_imported("yaml.representer")
def _adapt_yaml(module: ModuleType) -> None:
    @replaces(module.BaseRepresenter, "represent_data")
    def represent(original: Any, dumper: Any, data: Any) -> Any:
        """It looks a value's representer up by exact type."""
        return original(dumper, _written(data) if is_marked(data) else data)


@when_imported("yaml.constructor")
def _adapt_yaml_reading(module: ModuleType) -> None:
    @replaces(module.BaseConstructor, "construct_object")
    def construct(original: Any, *args: Any, **options: Any) -> Any:
        """A number that went out unknown comes back unknown."""
        return _read_back(original(*args, **options))
