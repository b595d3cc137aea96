"""The run's unknown branches and sizes, for its report."""

from __future__ import annotations

import shlex

from torch_fake.runner.branches.records import BRANCH, read_choices
from torch_fake.sandbox.policy import Sandbox


def notes_on_choices(sandbox: Sandbox) -> list[str]:
    notes = {}
    for kind, line, _, value, remark in read_choices(sandbox):
        flag = f"--assume {shlex.quote(f'{line}={str(value).lower()}')}"
        what = f"went the {str(value).lower()} way" if kind == BRANCH else f"has a size that counts as {value:,}"
        notes[kind, line] = f"Assumed: {line} {what}{', and ' * bool(remark)}{remark} ({flag})"
    return list(notes.values())
