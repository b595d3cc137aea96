"""Downloads into the caches of models are real: they hold no fakes, and the next run should find them."""

from __future__ import annotations

import importlib.metadata
import os
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch.hub

from torch_fake.engine.imports import when_imported
from torch_fake.runner.files.guard import for_real
from torch_fake.runner.files.overlay import is_within
from torch_fake.runner.files.redirection import redirects, to_write


def _hugging_face_home() -> str:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return os.path.expanduser(os.environ.get("HF_HOME", default))


def download_caches() -> list[str]:
    named = filter(None, map(os.environ.get, ("HF_HUB_CACHE", "HF_XET_CACHE", "HF_MODULES_CACHE")))
    return [_hugging_face_home(), *map(os.path.expanduser, named), os.path.dirname(torch.hub.get_dir())]


def _into_cache(function: Any, *args: Any, **kwargs: Any) -> Any:
    """A cache that cannot be written, as macOS's guard has it for one that the script names, is laid over."""
    try:
        return for_real(function, *args, **kwargs)
    except PermissionError:
        return function(*args, **kwargs)


def writable_caches() -> list[str]:
    """The `datasets` library writes and maps Arrow files from native code, all over its cache."""
    if not any(importlib.metadata.distributions(name="datasets")):
        return []
    cache = os.path.expanduser(os.environ.get("HF_DATASETS_CACHE", os.path.join(_hugging_face_home(), "datasets")))
    with suppress(OSError):
        os.makedirs(cache, exist_ok=True)
    return [cache]


@when_imported("huggingface_hub.file_download")
def _adapt_hub_files(module: ModuleType) -> None:
    redirects(module, "_hf_hub_download_to_cache_dir", "_cache_commit_hash_for_specific_revision")(_into_cache)

    @redirects(module, "xet_get")
    def download_to_local_folder(original: Any, *, incomplete_path: Any, **options: Any) -> Any:
        return for_real(original, incomplete_path=Path(to_write(incomplete_path, keep=True)), **options)


@when_imported("huggingface_hub._snapshot_download")
def _adapt_hub_snapshots(module: ModuleType) -> None:
    @redirects(module, "snapshot_download")
    def download(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if kwargs.get("local_dir") else _into_cache(original, *args, **kwargs)


@when_imported("transformers.dynamic_module_utils")
def _adapt_remote_code(module: ModuleType) -> None:
    """A model's own code is downloaded to this cache."""
    redirects(module, "get_cached_module_file")(_into_cache)


@redirects(torch.hub, "download_url_to_file")
def _download_weights(original: Any, url: str, dst: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_within(os.path.abspath(dst), os.path.abspath(torch.hub.get_dir())):
        return original(url, dst, *args, **kwargs)
    _into_cache(os.makedirs, os.path.dirname(dst), exist_ok=True)
    return _into_cache(original, url, dst, *args, **kwargs)


redirects(torch.hub, "_get_cache_or_reload")(_into_cache)

redirects(SourceFileLoader, "set_data")(for_real)  # Python's own cache of bytecode
