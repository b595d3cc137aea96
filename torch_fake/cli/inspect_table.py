"""The table of layers that `inspect` prints."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from torch_fake.analysis.reports import units
from torch_fake.analysis.reports.report import ModuleReport

Children = dict[str | None, list[ModuleReport]]


def layer_table(modules: list[ModuleReport], depth: int, passes: int) -> Table:
    """Numbered layers that are alike share a row, which gives the figures of one. FLOPs are for one forward pass."""
    children: Children = {}
    for module in modules:
        children.setdefault(module.parent, []).append(module)
    names = Column("Layer"), Column("Output", no_wrap=True)
    numbers = (Column(title, justify="right", no_wrap=True) for title in ("Parameters", "Forward"))
    table = Table(*names, *numbers, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for level, label, module in _rows(children, None, 0, depth):
        table.add_row(
            Text.assemble(" " * level + label, (f" {module.type}" * (label != module.type), "dim"), no_wrap=True),
            Text(module.outputs[0] if module.outputs else ""),
            f"{module.parameters:,}" if module.parameters else "",
            units.flops(module.forward_flops // passes) if module.forward_flops else "",
        )
    return table


def _rows(children: Children, parent: str | None, level: int, depth: int) -> Iterator[tuple[int, str, ModuleReport]]:
    for _, alike in itertools.groupby(children.get(parent, ()), _likeness):
        first, *others = alike
        label = _own_name(first) + (f"-{_own_name(others[-1])} (x{len(others) + 1})" if others else "")
        if first.calls or first.parameters:
            yield level, label, first
        if level < depth:
            yield from _rows(children, first.name, level + 1, depth)


def _own_name(module: ModuleReport) -> str:
    return module.name.removeprefix(f"{module.parent}.")


def _likeness(module: ModuleReport) -> Any:
    if not _own_name(module).isdecimal():
        return module.name
    return module.type, module.outputs, module.parameters, module.forward_flops
