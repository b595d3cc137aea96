"""Of HTTP's requests only reads pass: a dry run's made-up checkpoints and metrics would join or replace real ones.

A client that is not named here cannot connect at all.
"""

from __future__ import annotations

import http.client
import re
from collections.abc import Iterable
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from torch_fake.engine.diagnostics.errors import explain
from torch_fake.engine.patches import when_imported
from torch_fake.patching import Scope, patch
from torch_fake.sandbox import addresses
from torch_fake.sandbox.membership import guards
from torch_fake.sandbox.refusals import RefusedRequest
from torch_fake.sandbox.sockets import checked_client, closed_sandbox

_HUB_QUESTION = re.compile(r"/api/(models|datasets|spaces|buckets)/[^/]+(/[^/]+)?/paths-info(/[^/]+)?$")
_EC2_SIGN_IN = "PUT", "169.254.169.254", "/latest/api/token"  # it has no body, and reading from S3 needs it


def is_read(method: str, host: str, path: str) -> bool:
    is_question = method == "POST" and bool(_HUB_QUESTION.search(path))
    return method in ("GET", "HEAD") or is_question or (method, host, path) == _EC2_SIGN_IN


def _check(method: str, host: str, port: int | None, url: object, headers: Iterable[Any] = ()) -> None:
    path = urlsplit(str(url)).path  # a query may hold a signature
    method = "WebSocket" if any(str(name).lower() == "upgrade" for name in headers) else method.upper()
    sandbox = closed_sandbox()
    if sandbox and not is_read(method, host, path) and addresses.refusal(sandbox, (host, port or 80)):
        problem, remedy = "a dry run sends nothing to a server.", "Turn it off, or pass --allow-uploads."
        raise RefusedRequest(explain(problem, f"{method} {host}{path}", remedy))


@patch(http.client.HTTPConnection, "putrequest", scope=Scope.RUN, why="of HTTP's requests only reads pass")
def _begin_request(original: Any, connection: Any, method: str, url: str, *args: Any, **options: Any) -> Any:
    """urllib, requests and boto3 all come through here."""
    _check(method, connection.host, connection.port, url)
    return original(connection, method, url, *args, **options)


@patch(http.client.HTTPConnection, "putheader", scope=Scope.RUN, why="of HTTP's requests only reads pass")
def _add_header(original: Any, connection: Any, header: Any, *values: Any) -> Any:
    """A GET can ask to change to another protocol."""
    _check("GET", connection.host, connection.port, "", [header])
    return original(connection, header, *values)


@patch(http.client.HTTPConnection, "connect", scope=Scope.RUN, why="a checked HTTP client may connect anywhere")
def _connect(original: Any, connection: Any) -> Any:
    """Each request on the connection is checked as it begins."""
    with checked_client():
        return original(connection)


@when_imported("urllib3.connection")
def _adapt_urllib3(module: ModuleType) -> None:
    guards(module.HTTPConnection, "_new_conn")(_connect)


@when_imported("httpx")
@when_imported("httpx2")
def _adapt_httpx(module: ModuleType) -> None:
    @guards(module.HTTPTransport, "handle_request")
    def send(original: Any, transport: Any, request: Any) -> Any:
        """Every request that goes to a socket, those after a redirection too."""
        _check(request.method, request.url.host, request.url.port, request.url, request.headers)
        with checked_client():
            return original(transport, request)

    @guards(module.AsyncHTTPTransport, "handle_async_request")
    async def send_later(original: Any, transport: Any, request: Any) -> Any:
        """Every request that goes to a socket, those after a redirection too."""
        _check(request.method, request.url.host, request.url.port, request.url, request.headers)
        with checked_client():
            return await original(transport, request)


@when_imported("aiohttp.connector")
def _adapt_aiohttp(module: ModuleType) -> None:
    @guards(module.BaseConnector, "connect")
    async def connect(original: Any, connector: Any, req: Any, *args: Any, **options: Any) -> Any:
        """Every request asks for a connection, also where one is kept alive."""
        _check(req.method, req.url.host, req.url.port, req.url, req.headers)
        with checked_client():
            return await original(connector, req, *args, **options)


@when_imported("wandb")
def _adapt_wandb(module: ModuleType) -> None:
    @guards(module, "init")
    def init(original: Any, *args: Any, **options: Any) -> Any:
        """Its argument counts for more than the environment."""
        return original(*args, **(options | {"mode": "disabled"} if closed_sandbox() else options))


@when_imported("huggingface_hub.hf_api")
def _adapt_hub(module: ModuleType) -> None:
    @guards(module.HfApi, "create_commit", "create_repo", "preupload_lfs_files", "upload_large_folder")
    def refuse(original: Any, *args: Any, **kwargs: Any) -> Any:
        """Also with --allow-uploads: fake weights would replace a model's real ones."""
        problem = "a dry run does not change repositories on the Hugging Face Hub."
        raise RefusedRequest(explain(problem, f"HfApi.{original.__name__}", "Turn off push_to_hub for this run."))
