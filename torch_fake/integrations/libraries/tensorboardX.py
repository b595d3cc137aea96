"""tensorboardX: no histogram is logged for unknown values."""

from __future__ import annotations

from torch_fake.integrations.common.summary_writers import patch_writer
from torch_fake.patching.versions import Support

SUPPORT = Support("tensorboardX", oldest="2.6", tested="2.6")

patch_writer("tensorboardX.writer:SummaryWriter")
