"""Places in Python and in libraries where an unknown number would pass for NaN, or could not be written down."""

from __future__ import annotations

import functools
import logging
import math
import statistics
from types import ModuleType
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from torch_fake.engine.diagnostics.assumptions import FINITE, answer_with_local
from torch_fake.engine.patches import assign, replaces, when_imported
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.engine.unknown_numbers import (
    UnknownNumber,
    current_assumptions,
    flags_among,
    holds_unknown,
    is_unknown_array,
)
from torch_fake.engine.unknowns.non_finite import examples, spread
from torch_fake.runner.array_libraries import is_unknown
from torch_fake.runner.rewriting.library_code import rewritten_function
from torch_fake.runner.rewriting.restoring import restore, with_question_marks

torch.serialization.add_safe_globals([UnknownNumber])  # checkpoints hold the best loss


def _knowing_unknowns(original: Any) -> Any:
    """Unknown numbers are taken to be finite, and `math` would see the placeholder's NaN. Loops call it often."""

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


for _name in ("isnan", "isinf", "isfinite"):
    assign(math, _name, _knowing_unknowns)


@replaces(statistics, "mean", "fmean", "median", "stdev", "pstdev", "variance", "pvariance")
def _summarise(original: Any, data: Any, *args: Any, **options: Any) -> Any:
    """These sort their data, or turn them into fractions."""
    values = list(map(restore, data))
    if not holds_unknown(values):
        return original(values, *args, **options)
    return UnknownNumber(special=spread(flags_among(values)))


@replaces(logging.LogRecord, "getMessage")
def _format_message(original: Any, record: logging.LogRecord) -> str:
    if record.args and isinstance(record.msg, str) and current_assumptions().healthy:
        record.msg, record.args = with_question_marks(record.msg, record.args)
    return original(record)


assign(ReduceLROnPlateau, "step", rewritten_function)  # it compares `float(metrics)`


@when_imported("tqdm.std")
def _adapt_tqdm(module: ModuleType) -> None:
    @replaces(module.tqdm, "set_postfix")
    def set_postfix(original: Any, bar: Any, ordered_dict: Any = None, refresh: bool = True, **named: Any) -> Any:
        values = {**dict(ordered_dict or ()), **dict(sorted(named.items()))}
        return original(bar, {name: restore(value) for name, value in values.items()}, refresh)


@when_imported("torch.utils.tensorboard.writer")
@when_imported("tensorboardX.writer")
def _adapt_tensorboard(module: ModuleType) -> None:
    @replaces(module.SummaryWriter, "add_histogram")
    def add_histogram(original: Any, writer: Any, tag: str, values: Any, *args: Any, **kwargs: Any) -> None:
        """Unknown values have no histogram, so none is logged."""
        if not is_unknown(values):
            original(writer, tag, values, *args, **kwargs)


@when_imported("torchmetrics.utilities.data")
def _adapt_torchmetrics(module: ModuleType) -> None:
    answer_with_local(module._bincount, "minlength")  # the number of classes, or of pairs, which no value reaches
