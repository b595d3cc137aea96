"""aiohttp: only reads reach a server."""

from __future__ import annotations

from typing import Any

from torch_fake.patching import Scope, patch
from torch_fake.patching.versions import Support
from torch_fake.sandbox.requests import ONLY_READS, checked_request

SUPPORT = Support("aiohttp", oldest="3.13", tested="3.14")


@patch("aiohttp.connector:BaseConnector", "connect", scope=Scope.RUN, why=ONLY_READS)
async def _connect(original: Any, connector: Any, req: Any, *args: Any, **options: Any) -> Any:
    """Every request asks for a connection, also where one is kept alive."""
    with checked_request(req):
        return await original(connector, req, *args, **options)
