"""httpx: only reads reach a server."""

from __future__ import annotations

from torch_fake.integrations.common.httpx_transports import patch_transports
from torch_fake.patching.versions import Support

SUPPORT = Support("httpx", oldest="0.28", tested="0.29")

patch_transports("httpx")
