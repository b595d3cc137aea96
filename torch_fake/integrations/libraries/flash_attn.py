"""flash-attn 2, where it is installed: its functions take their real memory and time, and compute nothing."""

from __future__ import annotations

import functools

from torch_fake.integrations.kernels.flash.packages import adapt_installed
from torch_fake.patching import when_imported
from torch_fake.patching.versions import Support

SUPPORT = Support("flash-attn", oldest="2.7", tested="2.8")

when_imported("flash_attn", why="its kernels need a GPU")(functools.partial(adapt_installed, version=2))
