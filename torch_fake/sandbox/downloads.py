"""Downloads go to the scratch folder like any write. Those into a library's cache are marked, to be kept afterwards."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch.hub

from torch_fake.engine.patches import when_imported
from torch_fake.patching import Scope, patch
from torch_fake.patching.activation import this_thread
from torch_fake.sandbox.kept import signature
from torch_fake.sandbox.membership import guards, using
from torch_fake.sandbox.policy import Sandbox, is_within


@contextmanager
def downloading() -> Iterator[list[Any]]:
    """Add paths to the list. Of those, what the block itself has written is kept; a cache hit may be the script's."""
    sandbox, paths = this_thread.sandbox, list[Any]()
    assert sandbox is not None
    start = _tick(sandbox)
    yield paths
    entries = [os.path.split(os.path.abspath(path)) for path in paths]
    resolved = [os.path.join(os.path.realpath(folder), name) for folder, name in entries]
    with using(None):
        for path in resolved:
            with suppress(FileNotFoundError):
                if os.lstat(sandbox.top + path).st_mtime_ns > start:
                    sandbox.record("downloads", path, signature(sandbox.top + path))


def _tick(sandbox: Sandbox) -> int:
    """A time on the file system's own coarse clock, which every later write comes after."""
    with tempfile.TemporaryFile(dir=sandbox.scratch) as clock, using(None):
        start = os.fstat(clock.fileno()).st_mtime_ns
        while os.fstat(clock.fileno()).st_mtime_ns == start:
            os.pwrite(clock.fileno(), b"\0", 0)
    return start


@when_imported("huggingface_hub.file_download")
def _adapt_hub_files(module: ModuleType) -> None:
    @guards(module, "_hf_hub_download_to_cache_dir")
    def download(original: Any, **options: Any) -> Any:
        """It gives a link in a snapshot, which leads to a blob."""
        with downloading() as paths:
            if isinstance(link := original(**options), str):
                paths += link, os.path.realpath(link)
        return link

    guards(module, "_cache_commit_hash_for_specific_revision")(_note_revision)


@when_imported("huggingface_hub._snapshot_download")
def _adapt_hub_snapshots(module: ModuleType) -> None:
    guards(module, "_cache_commit_hash_for_specific_revision")(_note_revision)


def _note_revision(original: Any, storage_folder: str, revision: str, commit_hash: str) -> None:
    """Offline, the cache is found only through this file."""
    with downloading() as paths:
        original(storage_folder, revision, commit_hash)
        paths.append(os.path.join(storage_folder, "refs", revision))


@when_imported("datasets.utils.file_utils")
def _adapt_datasets(module: ModuleType) -> None:
    @guards(module, "get_from_cache")
    def download(original: Any, *args: Any, **options: Any) -> str:
        """The file as it came. The Arrow tables that are made of it may hold what the script has computed."""
        with downloading() as paths:
            path = original(*args, **options)
            paths += path, f"{path}.json"
        return path


@patch("torch.hub", "download_url_to_file", scope=Scope.RUN, why="a download is kept in the real cache")
def _download_weights(original: Any, url: str, dst: Any, *args: Any, **kwargs: Any) -> None:
    """torchvision's and timm's weights."""
    with downloading() as paths:
        original(url, dst, *args, **kwargs)
        if is_within(os.path.abspath(dst), os.path.abspath(torch.hub.get_dir())) and not url.startswith("file:"):
            paths.append(dst)


@patch("torch.hub", "_get_cache_or_reload", scope=Scope.RUN, why="a download is kept in the real cache")
def _download_repository(original: Any, *args: Any, **kwargs: Any) -> str:
    """`torch.hub.load` unpacks a repository's archive."""
    with downloading() as paths:
        folder = original(*args, **kwargs)
        paths += (path for path in Path(folder).rglob("*") if not path.is_dir())
    return folder
