"""Of HTTP's requests only reads pass: a dry run's made-up checkpoints and metrics would join or replace real ones.

A client that has no adapter cannot connect at all.
"""

from __future__ import annotations

import http.client
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any
from urllib.parse import urlsplit

from torch_fake.engine.diagnostics.errors import explain
from torch_fake.patching import Scope, patch
from torch_fake.sandbox import addresses
from torch_fake.sandbox.refusals import RefusedRequest
from torch_fake.sandbox.sockets import checked_client, closed_sandbox

ONLY_READS = "only HTTP requests that read may pass"
MAY_CONNECT = "a checked HTTP client may connect anywhere"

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


def checked_request(request: Any) -> AbstractContextManager[None]:
    """For a client's request object. Inside the block, the client may connect."""
    _check(request.method, request.url.host, request.url.port, request.url, request.headers)
    return checked_client()


@patch(http.client.HTTPConnection, "putrequest", scope=Scope.RUN, why=ONLY_READS)
def _begin_request(original: Any, connection: Any, method: str, url: str, *args: Any, **options: Any) -> Any:
    """urllib, requests and boto3 all come through here."""
    _check(method, connection.host, connection.port, url)
    return original(connection, method, url, *args, **options)


@patch(http.client.HTTPConnection, "putheader", scope=Scope.RUN, why=ONLY_READS)
def _add_header(original: Any, connection: Any, header: Any, *values: Any) -> Any:
    """A GET can ask to change to another protocol."""
    _check("GET", connection.host, connection.port, "", [header])
    return original(connection, header, *values)


@patch(http.client.HTTPConnection, "connect", scope=Scope.RUN, why=MAY_CONNECT)
def connect(original: Any, connection: Any) -> Any:
    """Each request on the connection is checked as it begins."""
    with checked_client():
        return original(connection)
