"""TorchMetrics: a count of unknown labels has one entry for each class."""

from __future__ import annotations

from types import ModuleType

from torch_fake.engine.diagnostics.assumptions import answer_with_local
from torch_fake.patching import Scope, patch, ways
from torch_fake.patching.versions import Support

SUPPORT = Support("torchmetrics", oldest="1.8", tested="1.9")


@patch(
    "torchmetrics.utilities.data",
    "_bincount",
    scope=Scope.RUN,
    way=ways.once,
    why="the size of a count would depend on unknown labels",
)
def _count_every_class(module: ModuleType) -> None:
    answer_with_local(module._bincount, "minlength")  # the number of classes, or of pairs, which no value reaches
