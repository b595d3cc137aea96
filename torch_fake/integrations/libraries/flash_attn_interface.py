"""flash-attn 3, where it is installed: its functions take their real memory and time, and compute nothing."""

from __future__ import annotations

import functools

from torch_fake.integrations.kernels.flash.packages import adapt_installed
from torch_fake.patching import when_imported
from torch_fake.patching.versions import Support

SUPPORT = Support("flash-attn-3", oldest="3.0", tested="3.0")

when_imported("flash_attn_interface", why="its kernels need a GPU")(functools.partial(adapt_installed, version=3))
