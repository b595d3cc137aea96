"""scikit-learn, SciPy and matplotlib would take unknown numbers for NaN, so they are met at the entrance."""

from __future__ import annotations

import inspect
import warnings
from types import FunctionType, ModuleType
from typing import Any

from torch_fake.engine.patches import replaces, when_imported
from torch_fake.engine.tensors.tensor import FakeTensor
from torch_fake.engine.unknown_numbers import Unknown, UnknownNumber, current_assumptions, is_unknown_array
from torch_fake.runner.rewriting.restoring import for_numpy

_SAME_LABELS = "unknown predictions are among the true labels"
_SCORES = ("_score", "_error", "_loss", "_corrcoef", "classification_report", "confusion_matrix", "_fscore_support")
_SIZED_BY_VALUES = {"orth", "null_space", "find_repeats", "sigmaclip"}
_DISTRIBUTIONS = ("hist", "boxplot")
_PLOTS = ("plot", "scatter", "bar", "barh", "imshow", "fill_between", "errorbar", "pcolormesh", "quiver", "stem")


def _as_numbers(data: Any) -> Any:
    """An unknown number or array where the data hold any, and otherwise the data."""
    if isinstance(data, FakeTensor):
        return data.detach().numpy() if data._contents.value is None and data.is_cpu else data
    is_of_tensors = isinstance(data, (list, tuple)) and data and isinstance(data[0], FakeTensor)
    return for_numpy([each.tolist() for each in data] if is_of_tensors and is_unknown(data[0]) else data)


def is_unknown(data: Any) -> bool:
    if isinstance(data, FakeTensor):
        return data._contents.value is None
    first = data[0] if isinstance(data, (list, tuple)) and data else None
    return isinstance(for_numpy(data), Unknown) or (first is not None and is_unknown(first))


def _score(original: Any, *args: Any, **options: Any) -> Any:
    if not any(map(is_unknown, (*args, *options.values()))):
        return original(*args, **options)
    is_table = original.__name__.endswith(("confusion_matrix", "_support")) or options.get("output_dict")
    if not is_table and options.get("average", "") is not None and options.get("multioutput") != "raw_values":
        return "?" if original.__name__ == "classification_report" else UnknownNumber()
    import numpy as np

    from torch_fake.engine.unknowns.arrays import as_unknown

    call = inspect.signature(original).bind(*args, **options)
    (_, truth), (name, predictions), *_ = call.arguments.items()
    if np.shape(truth) != np.shape(predictions):
        return original(*args, **options)
    if "multioutput" not in options:
        current_assumptions().note(_SAME_LABELS)
    call.arguments[name] = truth  # which gives a table of the right size
    return as_unknown(original(*call.args, **call.kwargs))


@when_imported("sklearn.metrics")
def _adapt_metrics(module: ModuleType) -> None:
    """A score of unknown predictions is just one more unknown number."""
    replaces(module, *(name for name in module.__all__ if name.endswith(_SCORES)))(_score)


def _on_varied_numbers(original: Any, *args: Any, **options: Any) -> Any:
    if not any(map(is_unknown, (*args, *options.values()))):
        return original(*args, **options)
    from torch_fake.engine.unknowns.arrays import apply_function

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they would be about the stand-ins
        return apply_function(original, tuple(map(_as_numbers, args)), {k: _as_numbers(v) for k, v in options.items()})


@when_imported("scipy.stats")
@when_imported("scipy.linalg")
@when_imported("scipy.special")
@when_imported("scipy.spatial.distance")
def _adapt_scipy(module: ModuleType) -> None:
    functions = {name for name in module.__all__ if isinstance(vars(module).get(name), FunctionType)}
    replaces(module, *functions - _SIZED_BY_VALUES)(_on_varied_numbers)


@when_imported("scipy.optimize")
def _adapt_matching(module: ModuleType) -> None:
    replaces(module, "linear_sum_assignment")(_on_varied_numbers)


def _draw(original: Any, *args: Any, **options: Any) -> Any:
    """matplotlib leaves out NaN, and so all that is unknown."""
    if original.__name__ in _DISTRIBUTIONS and len(args) > 1 and is_unknown(args[1]):
        return original(args[0], [], *args[2:], **options)

    def plain(value: Any) -> Any:
        numbers = _as_numbers(value)
        return numbers.placeholders(float) if is_unknown_array(numbers) else value

    return original(*map(plain, args), **{name: plain(value) for name, value in options.items()})


@when_imported("matplotlib.axes._axes")
def _adapt_plots(module: ModuleType) -> None:
    replaces(module.Axes, *_DISTRIBUTIONS, *_PLOTS)(_draw)
