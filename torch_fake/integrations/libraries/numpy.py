"""NumPy: its text files under the Python overlay. Unknown arrays are the engine's, in `unknowns/arrays.py`."""

from __future__ import annotations

from typing import Any

from torch_fake.patching import Scope, patch
from torch_fake.patching.versions import Support

SUPPORT = Support("numpy", oldest="2.2", tested="2.6")


@patch(
    "numpy.lib._datasource:_FileOpeners", "__getitem__", scope=Scope.PYTHON_OVERLAY, why="it keeps the original `open`"
)
def _opener_for(original: Any, openers: Any, extension: str | None) -> Any:
    return open if extension is None else original(openers, extension)
