"""pandas holds an unknown number as a NaN payload, which it would skip as missing."""

from __future__ import annotations

import functools
from typing import Any

from torch_fake.engine.unknown_numbers import (
    COMPUTED,
    MARK,
    Unknown,
    UnknownNumber,
    current_assumptions,
    needs_value,
    with_bare_data,
)
from torch_fake.patching import Scope, patch
from torch_fake.patching.versions import Support

SUPPORT = Support("pandas", oldest="2.3", tested="3.1")

_MOMENTS = ("mean", "sum", "std", "var", "corr")
_OF_WINDOWS = (*_MOMENTS, "median", "min", "max", "sem", "quantile")
_OF_TABLES = (*_OF_WINDOWS, "prod", "cumsum", "cummin", "cummax", "describe")
_ENDS = ("first", "last")
_NEED_VALUES = (
    "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "eq", "ne", "lt", "le", "gt", "ge", "isin",
    "idxmin", "idxmax", "sort_values", "nlargest", "nsmallest", "rank", "value_counts", "nunique", "mode",
    "drop_duplicates",
)  # fmt: skip
_COLUMNS_AT = {"sort_values": (0, "by"), "nlargest": (1, "columns"), "nsmallest": (1, "columns")}

_summarises = functools.partial(patch, scope=Scope.RUN, why="a summary would skip unknown numbers as missing")
_needs_values = functools.partial(patch, scope=Scope.RUN, why="it would compare or rank unknown numbers as NaN")
_stores = functools.partial(patch, scope=Scope.RUN, why="pandas would store an unknown number as an object")


def _is_marked(table: Any) -> bool:
    from torch_fake.engine.unknowns.arrays import is_marked_in_part

    blocks = getattr(getattr(table, "_mgr", None), "blocks", ())  # far quicker than a look at each column
    return isinstance(table, Unknown) or any(is_marked_in_part(block.values) for block in blocks)


@_summarises("pandas:Series", *_OF_TABLES)
@_summarises("pandas:DataFrame", *_OF_TABLES)
@_summarises("pandas.core.groupby:SeriesGroupBy", *_OF_TABLES, *_ENDS)
@_summarises("pandas.core.groupby:DataFrameGroupBy", *_OF_TABLES, *_ENDS)
@_summarises("pandas.core.window:Rolling", *_OF_WINDOWS)
@_summarises("pandas.core.window:Expanding", *_OF_WINDOWS)
@_summarises("pandas.core.window:Rolling", *_ENDS, if_absent="skip")  # new in pandas 3
@_summarises("pandas.core.window:Expanding", *_ENDS, if_absent="skip")
@_summarises("pandas.core.window:ExponentialMovingWindow", *_MOMENTS)
def _summarise(original: Any, source: Any, *args: Any, **options: Any) -> Any:
    result, table = original(source, *args, **options), source if hasattr(type(source), "iloc") else source.obj
    if not _is_marked(table):
        return result
    if not hasattr(result, "iloc"):
        return UnknownNumber()
    if table.ndim == 1 or options.get("axis") in (1, "columns") or original.__name__ == "corr":
        return type(result)(MARK, *result.axes)
    unknown = [name for name, column in table.items() if _is_marked(column)]
    if result.ndim == 1:  # assignment would drop the NaN payload
        return type(result)([MARK if name in unknown else value for name, value in result.items()], result.index)
    result[[name for name in unknown if name in result]] = MARK
    return result


@_needs_values("pandas:Series", *_NEED_VALUES, "between", "argmin", "argmax", "argsort", "unique")
@_needs_values("pandas:DataFrame", *_NEED_VALUES)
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


@patch("pandas.core.dtypes.missing", "_isna_array", scope=Scope.RUN, why="an unknown number is not a missing one")
def _is_missing(original: Any, values: Any, *args: Any, **options: Any) -> Any:
    from torch_fake.engine.unknowns.arrays import is_marked_in_part, marks_in

    missing = original(values, *args, **options)
    return missing & ~marks_in(values) if is_marked_in_part(values) else missing


_stores("pandas:Series", "__init__", "__setitem__")(with_bare_data)
_stores("pandas:DataFrame", "__init__", "__setitem__")(with_bare_data)
_stores("pandas.core.indexing:_LocationIndexer", "__setitem__")(with_bare_data)
