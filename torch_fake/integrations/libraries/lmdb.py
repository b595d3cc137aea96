"""LMDB: its environments under the Python overlay, with a copy-up of one that is opened for writing."""

from __future__ import annotations

import os
from typing import Any

from torch_fake.patching.versions import Support
from torch_fake.sandbox.overlay.native import redirect_path
from torch_fake.sandbox.overlay.redirection import to_read, to_write

SUPPORT = Support("lmdb", oldest="1.7", tested="3.0")


def _opens_lmdb(path: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """An environment is a folder with `data.mdb` in it, or one file. A folder may be in both layers."""
    data = os.path.join(os.fsdecode(path), "data.mdb")
    has_data = os.path.isfile(data)
    if kwargs.get("readonly"):
        kwargs["lock"] = False  # a reader would write its lock file
        return os.path.dirname(to_read(data)) if has_data else to_read(path)
    if has_data:
        to_write(data, keep=True)
    return to_write(path, keep=True)


redirect_path("lmdb", "open", 0, "path", _opens_lmdb)
redirect_path("lmdb", "Environment", 0, "path", _opens_lmdb)
