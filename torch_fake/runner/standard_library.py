"""Places in the standard library where an unknown number would pass for NaN, or could not be written down."""

from __future__ import annotations

import functools
import json
import logging
import math
import statistics
from typing import Any

from torch_fake.engine.diagnostics.assumptions import FINITE
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.engine.unknown_numbers import (
    UnknownNumber,
    current_assumptions,
    flags_among,
    holds_unknown,
    is_marked,
    is_unknown_array,
)
from torch_fake.engine.unknowns.non_finite import examples, spread
from torch_fake.integrations.common.numbers_in_text import read_back, written
from torch_fake.integrations.common.unknown_data import restore
from torch_fake.patching import Scope, patch, ways
from torch_fake.runner.rewriting.restoring import with_question_marks


@patch(math, "isnan", "isinf", "isfinite", scope=Scope.RUN, way=ways.value, why="an unknown number is not NaN")
def _knowing_unknowns(original: Any) -> Any:
    """Unknown numbers are taken to be finite, and `math` would see the NaN that carries one. Loops call it often."""

    @functools.wraps(original)
    def check(value: Any, /) -> Any:
        return original(value) if type(value) is float and value == value else _check_finite(original, value)

    return check


def _check_finite(original: Any, value: Any) -> Any:
    number = value.item() if isinstance(value, FakeTensor) or is_unknown_array(value) else restore(value)
    if not isinstance(number, UnknownNumber):
        return original(number)
    answers = set(map(original, examples(number.special)))
    if len(answers) > 1:
        return UnknownNumber(bool, number.origin)
    current_assumptions().note(FINITE)
    return answers.pop()


@patch(
    statistics,
    "mean",
    "fmean",
    "median",
    "stdev",
    "pstdev",
    "variance",
    "pvariance",
    scope=Scope.RUN,
    why="a summary of unknown numbers is unknown",
)
def _summarise(original: Any, data: Any, *args: Any, **options: Any) -> Any:
    """These sort their data, or turn them into fractions."""
    values = list(map(restore, data))
    if not holds_unknown(values):
        return original(values, *args, **options)
    return UnknownNumber(special=spread(flags_among(values)))


@patch(logging.LogRecord, "getMessage", scope=Scope.RUN, why="`%f` would print an unknown number as nan")
def _format_message(original: Any, record: logging.LogRecord) -> str:
    if record.args and isinstance(record.msg, str) and current_assumptions().healthy:
        record.msg, record.args = with_question_marks(record.msg, record.args)
    return original(record)


@patch(json.encoder, "c_make_encoder", scope=Scope.RUN, why="an unknown number is written as NaN")
def _encode_json_natively(original: Any, markers: Any, default: Any, *rest: Any) -> Any:
    """C takes an unknown number for an object that JSON has no form for."""
    return original(markers, lambda x: written(x) if type(x) is UnknownNumber else default(x), *rest)


@patch(json.encoder, "_make_iterencode", scope=Scope.RUN, why="an unknown number is written as NaN")
def _encode_json(original: Any, markers: Any, default: Any, encoder: Any, indent: Any, write: Any, *rest: Any) -> Any:
    """The encoder in Python would ask the number for its digits."""

    def write_float(number: Any) -> str:
        return write(float(written(number)) if is_marked(number) else number)

    def write_int(number: Any) -> str:
        return write_float(number) if is_marked(number) else int.__repr__(number)

    return original(markers, default, encoder, indent, write_float, *rest, _intstr=write_int)


@patch(json.JSONDecoder, "raw_decode", scope=Scope.RUN, why="a NaN written for an unknown number is read back as one")
def _decode_json(original: Any, decoder: Any, s: str, idx: int = 0) -> Any:
    value, end = original(decoder, s, idx)
    if current_assumptions().has_written_nan and "NaN" in s:
        value = _with_unknowns_back(value)
    return value, end


def _with_unknowns_back(value: Any) -> Any:
    """In place, since hooks may have chosen the containers."""
    inner = value if isinstance(value, (list, dict)) else getattr(value, "__dict__", None)
    if not isinstance(inner, (list, dict)):
        return read_back(value)
    for key in range(len(inner)) if isinstance(inner, list) else list(inner):
        inner[key] = _with_unknowns_back(inner[key])
    return value
