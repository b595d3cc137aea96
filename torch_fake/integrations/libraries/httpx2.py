"""httpx2: only reads reach a server."""

from __future__ import annotations

from torch_fake.integrations.common.httpx_transports import patch_transports
from torch_fake.patching.versions import Support

SUPPORT = Support("httpx2", oldest="2.0", tested="2.18")

patch_transports("httpx2")
