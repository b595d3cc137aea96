"""pandas and pyarrow hold an unknown number as a marked NaN, which pandas would skip as missing."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from torch_fake.engine.patches import replaces, when_imported
from torch_fake.engine.unknown_numbers import (
    COMPUTED,
    MARK,
    Unknown,
    UnknownNumber,
    current_assumptions,
    needs_value,
    with_bare_data,
)

_SUMMARIES = (
    "mean", "median", "sum", "prod", "min", "max", "std", "var", "sem", "quantile", "cumsum", "cummin", "cummax",
    "first", "last", "describe", "corr",
)  # fmt: skip
_NEED_VALUES = (
    "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "eq", "ne", "lt", "le", "gt", "ge", "between", "isin",
    "idxmin", "idxmax", "argmin", "argmax", "argsort", "sort_values", "nlargest", "nsmallest", "rank", "value_counts",
    "unique", "nunique", "mode", "drop_duplicates",
)  # fmt: skip
_COLUMNS_AT = {"sort_values": (0, "by"), "nlargest": (1, "columns"), "nsmallest": (1, "columns")}


def _is_marked(table: Any) -> bool:
    from torch_fake.engine.unknowns.arrays import is_marked_in_part

    blocks = getattr(getattr(table, "_mgr", None), "blocks", ())  # far quicker than a look at each column
    return isinstance(table, Unknown) or any(is_marked_in_part(block.values) for block in blocks)


def _summarise(original: Any, source: Any, *args: Any, **options: Any) -> Any:
    result, table = original(source, *args, **options), source if hasattr(type(source), "iloc") else source.obj
    if not _is_marked(table):
        return result
    if not hasattr(result, "iloc"):
        return UnknownNumber()
    if table.ndim == 1 or options.get("axis") in (1, "columns") or original.__name__ == "corr":
        return type(result)(MARK, *result.axes)
    unknown = [name for name, column in table.items() if _is_marked(column)]
    if result.ndim == 1:  # assigning the mark would store a plain NaN
        return type(result)([MARK if name in unknown else value for name, value in result.items()], result.index)
    result[[name for name in unknown if name in result]] = MARK
    return result


def _with_values(original: Any, table: Any, *args: Any, **options: Any) -> Any:
    """With an assumption, the call goes on as if every unknown number in it were that one."""
    assumptions = current_assumptions()
    if not any(map(_is_marked, (_used(original, table, args, options), *args))):
        return original(table, *args, **options)
    if (number := assumptions.number()) is None:
        raise needs_value(f"{COMPUTED}, in a table of pandas", branch=False, assumptions=assumptions)
    return original(*(_filled(each, number) if _is_marked(each) else each for each in (table, *args)), **options)


def _used(method: Any, table: Any, args: Any, options: dict[str, Any]) -> Any:
    if table.ndim == 1 or method.__name__ not in _COLUMNS_AT:
        return table
    position, keyword = _COLUMNS_AT[method.__name__]
    names = args[position] if len(args) > position else options.get(keyword)
    return table.filter(names if isinstance(names, list) else [names])


def _filled(table: Any, number: float) -> Any:
    from torch_fake.engine.unknowns.arrays import marks_in

    if isinstance(table, Unknown):
        return number
    if table.ndim == 2:
        return table.apply(lambda column: _filled(column, number) if _is_marked(column) else column)
    return table.mask(marks_in(table.values), number)


def _is_missing(original: Any, values: Any, *args: Any, **options: Any) -> Any:
    from torch_fake.engine.unknowns.arrays import is_marked_in_part, marks_in

    missing = original(values, *args, **options)
    return missing & ~marks_in(values) if is_marked_in_part(values) else missing


@when_imported("pandas")
def _adapt_pandas(pandas: ModuleType) -> None:
    groups, window = pandas.core.groupby, pandas.core.window
    grouped = groups.SeriesGroupBy, groups.DataFrameGroupBy, window.Rolling, window.Expanding
    for kind in (pandas.Series, pandas.DataFrame, *grouped, window.ExponentialMovingWindow):
        replaces(kind, *(name for name in _SUMMARIES if hasattr(kind, name)))(_summarise)
    for kind in (pandas.Series, pandas.DataFrame):
        replaces(kind, *(name for name in _NEED_VALUES if hasattr(kind, name)))(_with_values)
        replaces(kind, "__init__", "__setitem__")(with_bare_data)
    replaces(pandas.core.indexing._LocationIndexer, "__setitem__")(with_bare_data)
    replaces(pandas.core.dtypes.missing, "_isna_array")(_is_missing)


@when_imported("pyarrow")
def _adapt_pyarrow(pyarrow: ModuleType) -> None:
    for owner in (pyarrow, pyarrow.lib):
        replaces(owner, "array", "scalar")(with_bare_data)
