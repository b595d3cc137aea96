"""What a run has taken for unknown branches and sizes. All its processes write to one file, and go the same way."""

from __future__ import annotations

from typing import NamedTuple

from torch_fake.sandbox.membership import using
from torch_fake.sandbox.policy import Sandbox

BRANCH, SIZE = "branch", "size"
_CHOICES = "choices.v1"


class Choice(NamedTuple):
    kind: str
    line: str  # the user's, as `--assume` takes it
    site: str  # the instruction that asked; one line may ask several times, also inside torch
    value: bool | int
    remark: str = ""


def write_choice(sandbox: Sandbox, choice: Choice) -> None:
    with using(None):
        sandbox.record(_CHOICES, *choice)


def read_choices(sandbox: Sandbox) -> list[Choice]:
    with using(None):
        return [Choice(*each) for each in sandbox.recorded(_CHOICES)]
