"""DTensor's caches."""

import sys


def clear_sharding_caches() -> None:
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor.debug import _clear_sharding_prop_cache

        _clear_sharding_prop_cache()
