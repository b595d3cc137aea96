"""httpx and httpx2 have the same transports. Every request passes through one, also after an HTTP redirect."""

from __future__ import annotations

from typing import Any

from torch_fake.patching import Scope, patch
from torch_fake.sandbox.requests import ONLY_READS, checked_request


def _send(original: Any, transport: Any, request: Any) -> Any:
    with checked_request(request):
        return original(transport, request)


async def _send_async(original: Any, transport: Any, request: Any) -> Any:
    with checked_request(request):
        return await original(transport, request)


def patch_transports(package: str) -> None:
    patch(f"{package}:HTTPTransport", "handle_request", scope=Scope.RUN, why=ONLY_READS)(_send)
    patch(f"{package}:AsyncHTTPTransport", "handle_async_request", scope=Scope.RUN, why=ONLY_READS)(_send_async)
