"""Which of a model's parameters its forward passes have used."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from torch_fake.engine.diagnostics.notes import Notes, some


class _Watched(dict[str, Any]):
    """`module.weight` looks its parameter up by name, and `parameters()` does not. This holds for sharded ones too."""

    def __init__(self, parameters: dict[str, Any], running: list[bool]) -> None:
        super().__init__(parameters)
        self.used: set[str] = set()
        self._running = running  # empty outside a forward pass

    def __getitem__(self, name: str) -> Any:
        if self._running:
            self.used.add(name)
        return super().__getitem__(name)


@contextmanager
def noting_unused_parameters(model: nn.Module, notes: Notes) -> Iterator[None]:
    running: list[bool] = []
    watched = {}
    for module in model.modules():
        if isinstance(module._parameters, dict):
            module._parameters = watched[module] = _Watched(module._parameters, running)
    with (
        model.register_forward_pre_hook(lambda *_: running.append(True)),
        model.register_forward_hook(lambda *_: running.clear(), prepend=True),
    ):
        yield
    used = {id(table[name]) for table in watched.values() for name in table.used}
    unused = {id(each) for table in watched.values() for each in table.values() if each is not None} - used
    if count := sum(each.numel() for each in model.parameters() if id(each) in unused):
        notes.add(
            f"Unseen: {count:,} parameters never ran, in {some(_outermost(model, '', unused))}. Their weights count; "
            "their activations, gradients and optimizer state do not."
        )


def _outermost(module: nn.Module, prefix: str, unused: set[int]) -> Iterator[str]:
    yield from (prefix + name for name, each in module.named_parameters(recurse=False) if id(each) in unused)
    for name, child in module.named_children():
        if (own := {id(each) for each in child.parameters()}) and own <= unused:
            yield prefix + name
        else:
            yield from _outermost(child, f"{prefix}{name}.", unused)
