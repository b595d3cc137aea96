"""Weights & Biases: a dry run logs nothing."""

from __future__ import annotations

from typing import Any

from torch_fake.patching import Scope, patch
from torch_fake.patching.versions import Support
from torch_fake.sandbox.sockets import closed_sandbox

SUPPORT = Support("wandb", oldest="0.23", tested="0.32")


@patch("wandb", "init", scope=Scope.RUN, why="its `mode` argument overrides WANDB_MODE")
def _init(original: Any, *args: Any, **options: Any) -> Any:
    return original(*args, **(options | {"mode": "disabled"} if closed_sandbox() else options))
