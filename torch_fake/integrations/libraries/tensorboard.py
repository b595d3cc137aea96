"""TensorBoard, through torch's writer: no histogram is logged for unknown values."""

from __future__ import annotations

from torch_fake.integrations.common.summary_writers import patch_writer
from torch_fake.patching.versions import Support

SUPPORT = Support("tensorboard", oldest="2.20", tested="2.22")

patch_writer("torch.utils.tensorboard.writer:SummaryWriter")
