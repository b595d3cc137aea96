"""h5py: its files under the Python overlay."""

from __future__ import annotations

from torch_fake.patching.versions import Support
from torch_fake.sandbox.overlay.native import by_mode, redirect_path

SUPPORT = Support("h5py", oldest="3.15", tested="3.16")

redirect_path("h5py:File", "__init__", 1, "name", by_mode)
