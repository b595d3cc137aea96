"""Which code counts as loading data."""

from __future__ import annotations

import os

# Parts of file paths. Under `run`, a few random floats that such code draws are real. Adapters add their own.
LOADING_FOLDERS = [os.path.join("torch", "utils", "data", "")]
