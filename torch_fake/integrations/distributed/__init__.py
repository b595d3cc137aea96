"""One rank of a job, through torch.distributed itself. No other rank exists, and no socket is opened."""

import torch

if torch.distributed.is_available():
    from . import (  # noqa: F401
        checkpoints,
        collectives,
        ddp,
        dtensor,
        foreach,
        fsdp,
        groups,
        lockstep,
        objects,
        safetensors_shards,
        wrappers,
    )
