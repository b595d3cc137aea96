"""macOS's sandbox: the whole process gives up, for itself and all that it starts, writing outside some paths."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable


def restrict_process(writable: Iterable[str]) -> bool:
    """False where the system refuses, as inside another sandbox."""
    start = getattr(ctypes.CDLL(None), "sandbox_init_with_parameters", None)
    if start is None:
        return False
    # Paths go in as parameters, so that none can be read as a part of the profile.
    paths = {f"PATH{number}": os.path.realpath(path) for number, path in enumerate(("/dev", *writable))}
    filters = " ".join(f'(subpath (param "{name}"))' for name in paths)
    profile = f"(version 1) (allow default) (deny file-write*) (allow file-write* {filters})"
    words = [os.fsencode(word) for pair in paths.items() for word in pair]
    parameters = (ctypes.c_char_p * (len(words) + 1))(*words, None)
    return start(profile.encode(), ctypes.c_uint64(0), parameters, ctypes.byref(ctypes.c_char_p())) == 0
