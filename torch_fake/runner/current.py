"""Which run each thread is a part of."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch_fake.runner.session import Session


class _Thread(threading.local):
    session: Session | None = None


this_run = _Thread()
