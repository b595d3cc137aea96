"""Hugging Face Datasets: its downloads are kept."""

from __future__ import annotations

from typing import Any

from torch_fake.patching import Scope, patch
from torch_fake.patching.versions import Support
from torch_fake.sandbox.downloads import KEPT, downloading

SUPPORT = Support("datasets", oldest="4.4", tested="5.2")


@patch("datasets.utils.file_utils", "get_from_cache", scope=Scope.RUN, why=KEPT)
def _download(original: Any, *args: Any, **options: Any) -> str:
    """The file as it came. The Arrow tables that are made of it may hold what the script has computed."""
    with downloading() as paths:
        path = original(*args, **options)
        paths += path, f"{path}.json"
    return path
