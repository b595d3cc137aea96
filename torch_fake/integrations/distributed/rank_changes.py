"""One process plays several ranks in turn."""

from collections.abc import Callable
from typing import Any

from torch.distributed import distributed_c10d

from torch_fake._torch.dtensor import clear_sharding_caches
from torch_fake.patching import patch


@patch(distributed_c10d, "_update_default_pg", why="DTensor's caches would give this rank an earlier rank's mesh")
def _start_afresh(original: Callable[[Any], None], group: Any) -> None:
    """The meshes of different ranks compare equal, though their coordinates differ."""
    clear_sharding_caches()
    original(group)
