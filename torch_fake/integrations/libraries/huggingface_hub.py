"""The Hugging Face Hub: downloads are kept, and repositories are never changed."""

from __future__ import annotations

import os
from typing import Any

from torch_fake.engine.diagnostics.errors import (
    explain,
)
from torch_fake.patching import Scope, patch
from torch_fake.patching.versions import Support
from torch_fake.sandbox.downloads import KEPT, downloading
from torch_fake.sandbox.refusals import RefusedRequest

SUPPORT = Support("huggingface_hub", oldest="1.33", tested="2.8")


@patch("huggingface_hub.file_download", "_hf_hub_download_to_cache_dir", scope=Scope.RUN, why=KEPT)
def _download(original: Any, **options: Any) -> Any:
    """It gives a link in a snapshot, which leads to a blob."""
    with downloading() as paths:
        if isinstance(link := original(**options), str):
            paths += link, os.path.realpath(link)
    return link


@patch("huggingface_hub.file_download", "_cache_commit_hash_for_specific_revision", scope=Scope.RUN, why=KEPT)
@patch("huggingface_hub._snapshot_download", "_cache_commit_hash_for_specific_revision", scope=Scope.RUN, why=KEPT)
def _note_revision(original: Any, storage_folder: str, revision: str, commit_hash: str) -> None:
    """Offline, the cache is found only through this file."""
    with downloading() as paths:
        original(storage_folder, revision, commit_hash)
        paths.append(os.path.join(storage_folder, "refs", revision))


@patch(
    "huggingface_hub.hf_api:HfApi",
    "create_commit",
    "create_repo",
    "preupload_lfs_files",
    scope=Scope.RUN,
    why="fake weights would replace a model's real ones",
)
def _refuse(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Also with --allow-uploads."""
    problem = "a dry run does not change repositories on the Hugging Face Hub."
    raise RefusedRequest(explain(problem, f"HfApi.{original.__name__}", "Turn off push_to_hub for this run."))
