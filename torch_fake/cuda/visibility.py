"""`CUDA_VISIBLE_DEVICES`: which of the machine's cards a process sees, and in which order."""

from __future__ import annotations

import os
import re
import uuid
from typing import TYPE_CHECKING, Any

from torch_fake.engine.parts.devices import MAX_GPUS
from torch_fake.patching import patch
from torch_fake.patching.activation import this_thread

if TYPE_CHECKING:
    from torch_fake.cuda.machine import Machine

VARIABLE = "CUDA_VISIBLE_DEVICES"


def uuid_of(card: int) -> uuid.UUID:
    """A hash, since CUDA_VISIBLE_DEVICES may name a card by any unique prefix of its UUID."""
    return uuid.uuid5(uuid.NAMESPACE_OID, f"torch_fake card {card}")


def visible_cards(setting: str, installed: int) -> list[int]:
    """As CUDA reads it: the list stops at the first entry that names no card, and a repeated one hides them all."""
    by_uuid = setting.startswith("GPU-")
    cards: list[int] = []
    for entry in setting.split(","):
        card = _card_with_uuid(entry, installed) if by_uuid else _leading_number(entry)
        if not 0 <= card < installed:
            break
        if card in cards:
            return []
        cards.append(card)
    return cards


def _leading_number(entry: str) -> int:
    found = re.match(r"[+-]?[0-9]{1,18}", entry.strip())
    return int(found[0]) if found else -1


def _card_with_uuid(entry: str, installed: int) -> int:
    matches = [
        card for card in range(installed) if entry.startswith("GPU-") and f"GPU-{uuid_of(card)}".startswith(entry)
    ]
    return matches[0] if len(matches) == 1 else -1


class Visibility:
    """`machine.visibility`. A mode sees all of its `gpu_count` cards, unless it is told to follow the variable."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.installed = machine.engine.gpu_count
        self.has_any_card = False  # the machine has whichever cards the variable names
        self.cards = list(range(self.installed))  # by device index
        self.setting: str | None = None
        self.is_fixed = True  # CUDA reads the variable once, when it is first used

    def follow_environment(self, *, has_any_card: bool) -> None:
        self.has_any_card, self.is_fixed = has_any_card, False
        self.update(os.environ.get(VARIABLE))

    def update(self, setting: str | None) -> None:
        if self.is_fixed or self._machine.has_used_a_gpu():
            return
        installed = MAX_GPUS if self.has_any_card else self.installed
        self.setting = setting
        self.cards = list(range(self.installed)) if setting is None else visible_cards(setting, installed)
        self._machine.set_gpu_count(len(self.cards))


@patch("os", "putenv", "unsetenv", why=f"a script may set {VARIABLE} before it uses CUDA")
def _change_environment(original: Any, name: Any, *value: Any) -> None:
    """Every change to `os.environ` comes through here."""
    original(name, *value)
    if os.fsdecode(name) == VARIABLE:
        mode: Any = this_thread.engine
        mode.machine.visibility.update(os.fsdecode(value[0]) if value else None)
