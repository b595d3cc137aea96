"""`cudnn.benchmark`, whose trials of algorithms take workspaces of sizes that only cuDNN knows."""

from typing import Any

import torch

from torch_fake.engine.inference.outcomes import Call
from torch_fake.engine.operators import check, depends_on

_CONVOLUTIONS = "aten.convolution", "aten._convolution"


depends_on(*_CONVOLUTIONS)(lambda *args, **kwargs: torch.backends.cudnn.benchmark)


@check(*_CONVOLUTIONS)
def _note_autotuning(call: Call, *args: Any, **kwargs: Any) -> None:
    if call.device.type == "cuda" and torch.backends.cudnn.enabled and torch.backends.cudnn.benchmark:
        call.engine.notes.add("cudnn.benchmark is on. Its algorithms' workspaces are not counted, and can be large.")
