"""sqlite3 under the Python overlay: a copy-up of the database and its journal."""

from __future__ import annotations

import os
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from torch_fake.sandbox.overlay.native import redirect_path
from torch_fake.sandbox.overlay.redirection import to_read, to_write


def _opens_sqlite(path: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    name = os.fsdecode(path)
    if not (kwargs.get("uri") and name.startswith("file:")):
        return name if name in ("", ":memory:") else _copy_database(name)
    _, _, file, options, _ = urlsplit(name)
    if file in ("", ":memory:") or "mode=memory" in options:
        return name
    actual = to_read(unquote(file)) if "mode=ro" in options else _copy_database(unquote(file))
    return f"file:{quote(actual)}?{options}"


def _copy_database(name: str) -> str:
    for log in (f"{name}-wal", f"{name}-journal"):
        if os.path.exists(log):
            to_write(log, keep=True)
    return to_write(name, keep=True)


redirect_path("sqlite3", "connect", 0, "database", _opens_sqlite)
redirect_path("sqlite3.dbapi2", "connect", 0, "database", _opens_sqlite)
