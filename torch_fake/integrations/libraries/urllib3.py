"""urllib3, and so requests: it opens its own sockets, and `http.client` checks its requests."""

from __future__ import annotations

from torch_fake.patching import Scope, patch
from torch_fake.patching.versions import Support
from torch_fake.sandbox.requests import MAY_CONNECT, connect

SUPPORT = Support("urllib3", oldest="2.5", tested="2.8")

patch("urllib3.connection:HTTPConnection", "_new_conn", scope=Scope.RUN, why=MAY_CONNECT)(connect)
