"""A dry run changes nothing on other machines: its made-up checkpoints and metrics would join or replace real ones."""

from __future__ import annotations

import http.client
import re
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from torch_fake.engine.errors import FakeTensorError, explain
from torch_fake.engine.imports import when_imported
from torch_fake.runner.files.redirection import current, redirects

TRACKERS_OFF = {"WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled", "NEPTUNE_MODE": "offline"}

# Many services also answer questions by POST. These are S3's, Google Cloud Storage's and MLflow's changes.
_CHANGING_POST = re.compile(r"[?&](delete|uploads)\b|^/upload/storage/|/api/2\.0/mlflow/(?!.*(search|get-))")
_SIGN_IN = "/latest/api/token"  # a PUT, which reading from S3 needs on EC2


def _are_refused() -> bool:
    return current.overlay is not None and not current.overlay.allowed.uploads


def _check_request(method: str, host: str, url: object) -> None:
    _, _, path, query, _ = urlsplit(str(url))
    method = method.upper()
    is_change = method in ("PUT", "PATCH", "DELETE") or (method == "POST" and _CHANGING_POST.search(f"{path}?{query}"))
    if is_change and path != _SIGN_IN and _are_refused():
        problem, remedy = "a dry run does not change data on a server.", "Turn it off, or pass --allow-uploads."
        raise FakeTensorError(explain(problem, f"{method} {host}{path}", remedy))  # a query may hold a signature


@redirects(http.client.HTTPConnection, "putrequest")
def _send(original: Any, connection: Any, method: str, url: str, *args: Any, **options: Any) -> Any:
    """urllib, requests and boto3 all come through here."""
    _check_request(method, connection.host, url)
    return original(connection, method, url, *args, **options)


@when_imported("httpx")
@when_imported("httpx2")
def _adapt_httpx(module: ModuleType) -> None:
    @redirects(module.Client, "send")
    @redirects(module.AsyncClient, "send")
    def send(original: Any, client: Any, request: Any, **options: Any) -> Any:
        _check_request(request.method, request.url.host, request.url)
        return original(client, request, **options)


@when_imported("aiohttp.client")
def _adapt_aiohttp(module: ModuleType) -> None:
    @redirects(module.ClientSession, "_request")
    async def send(original: Any, session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
        _check_request(method, urlsplit(str(str_or_url)).hostname or "", str_or_url)
        return await original(session, method, str_or_url, **options)


@when_imported("wandb")
def _adapt_wandb(module: ModuleType) -> None:
    @redirects(module, "init")
    def init(original: Any, *args: Any, **options: Any) -> Any:
        """Its argument counts for more than the environment."""
        return original(*args, **(options | {"mode": "disabled"} if _are_refused() else options))


@when_imported("huggingface_hub.hf_api")
def _adapt_hub(module: ModuleType) -> None:
    @redirects(module.HfApi, "create_commit", "create_repo", "preupload_lfs_files", "upload_large_folder")
    def refuse(original: Any, *args: Any, **kwargs: Any) -> Any:
        problem = "a dry run does not change repositories on the Hugging Face Hub."
        raise FakeTensorError(explain(problem, f"HfApi.{original.__name__}", "Turn off push_to_hub for this run."))
