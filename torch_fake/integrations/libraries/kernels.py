"""Hugging Face's `kernels`: none is downloaded."""

from __future__ import annotations

from torch_fake.integrations.common.native_kernels import refuse_hub_kernel
from torch_fake.patching import patch
from torch_fake.patching.versions import Support

SUPPORT = Support("kernels", oldest="0.11", tested="0.19")

patch("kernels", "get_kernel", why="a kernel from the Hub needs a real GPU")(refuse_hub_kernel)
