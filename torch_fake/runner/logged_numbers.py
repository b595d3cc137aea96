"""Places in Python and in libraries where an unknown number would pass for NaN, or could not be written down."""

from __future__ import annotations

import json.encoder
import logging
import math
from types import ModuleType
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from torch_fake.engine.assumptions import FINITE, answer_with_local
from torch_fake.engine.imports import when_imported
from torch_fake.engine.patches import replaces
from torch_fake.engine.tensor import FakeTensor
from torch_fake.engine.unknown_numbers import UnknownNumber, current_assumptions, is_marked
from torch_fake.runner.array_libraries import is_unknown
from torch_fake.runner.restoring import restore, with_question_marks

torch.serialization.add_safe_globals([UnknownNumber])  # checkpoints hold the best loss


@replaces(math, "isnan", "isfinite")
def _check_finite(original: Any, value: Any, /) -> bool:
    if not is_marked(value := float(value) if isinstance(value, FakeTensor) else restore(value)):
        return original(value)
    current_assumptions().note(FINITE)
    return original(0.0)


@replaces(json.encoder, "_make_iterencode")
def _encode_json(original: Any, markers: Any, default: Any, encoder: Any, indent: Any, write: Any, *rest: Any) -> Any:
    """With `indent`, json finds NaN by `x != x`, and would write the invalid `nan`."""
    return original(markers, default, encoder, indent, lambda x: "NaN" if is_marked(x) else write(x), *rest)


@replaces(logging.LogRecord, "getMessage")
def _format_message(original: Any, record: logging.LogRecord) -> str:
    if record.args and isinstance(record.msg, str) and current_assumptions().healthy:
        record.msg, record.args = with_question_marks(record.msg, record.args)
    return original(record)


@replaces(ReduceLROnPlateau, "_is_better")
def _compare_metrics(original: Any, scheduler: Any, current: float, best: float) -> Any:
    return original(scheduler, restore(current), restore(best))


@when_imported("yaml.representer")
def _adapt_yaml(module: ModuleType) -> None:
    @replaces(module.BaseRepresenter, "represent_data")
    def represent(original: Any, dumper: Any, data: Any) -> Any:
        return original(dumper, math.nan if isinstance(data, UnknownNumber) else data)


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
