"""The allocator's recent events, and snapshots in the form that `torch.cuda._memory_viz` reads."""

from __future__ import annotations

import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

from .config import NO_LIMIT, AllocatorConfig
from .pools import Block, Pool
from .ranges import uncovered

Frame = dict[str, Any]  # "filename", "line" and "name"
FramesOf = Callable[[Any], list[Frame]]  # from the context given to malloc to its stack, innermost frame first


class History:
    """The last `max_entries` events."""

    def __init__(self, max_entries: int, earlier: History | None) -> None:
        self._events: deque[tuple[str, int, int, int, Any, int]] = deque(
            earlier._events if earlier else (), max_entries
        )

    def record(self, action: str, address: int, size: int, stream: int, context: Any) -> None:
        self._events.append((action, address, size, stream, context, time.time_ns() // 1000))

    def record_block(self, action: str, block: Block) -> None:
        self.record(action, block.address, block.requested, block.stream, block.context)

    def entries(self, frames_of: FramesOf) -> list[dict[str, Any]]:
        return [
            {
                "action": action,
                "device_free" if action == "oom" else "addr": address,
                "size": size,
                "stream": stream,
                "time_us": time_us,
                "compile_context": "N/A",
                "user_metadata": "",
                "pool_id": Pool.graph_id,
                "frames": _frames(context, frames_of),
            }
            for action, address, size, stream, context, time_us in list(self._events)
        ]


def describe_segments(
    device: int, pools: Iterable[Pool], allocated: Collection[Block], deferred: Collection[Block], frames_of: FramesOf
) -> list[dict[str, Any]]:
    segments = [_segment(device, pool, start, size) for pool in pools for start, size in pool.segments.items()]
    segments.sort(key=lambda segment: segment["address"])
    blocks = [
        _block(block.address, block.size, block.requested, state, _frames(block.context, frames_of))
        for state, group in (("active_allocated", allocated), ("active_pending_free", deferred))
        for block in group
    ]
    free = uncovered([(s["address"], s["total_size"]) for s in segments], [(b["address"], b["size"]) for b in blocks])
    blocks += [_block(start, size, 0, "inactive", []) for start, size in free]
    starts = [segment["address"] for segment in segments]
    for block in sorted(blocks, key=lambda block: block["address"]):
        segment = segments[bisect_right(starts, block["address"]) - 1]
        segment["blocks"].append(block)
        segment["requested_size"] += block["requested_size"]
        segment["active_size"] += block["size"] * (block["state"] != "inactive")
        segment["allocated_size"] += block["size"] * (block["state"] == "active_allocated")
    return segments


def describe_settings(config: AllocatorConfig) -> dict[str, Any]:
    divisions = config.roundup_power2_divisions or (0,) * 16
    return {
        "PYTORCH_CUDA_ALLOC_CONF": config.text,
        "max_split_size": signed_split_size(config),
        "garbage_collection_threshold": config.garbage_collection_threshold,
        "expandable_segments": config.expandable_segments,
        "roundup_power2_divisions": {str(2**index): count for index, count in enumerate(divisions)},
    }


def signed_split_size(config: AllocatorConfig) -> int:
    """torch reports the unsigned limit as a signed number."""
    return -1 if config.max_split_size == NO_LIMIT else config.max_split_size


def _frames(context: Any, frames_of: FramesOf) -> list[Frame]:
    return [] if context is None else frames_of(context)


def _segment(device: int, pool: Pool, start: int, size: int) -> dict[str, Any]:
    return {
        "device": device,
        "address": start,
        "total_size": size,
        "allocated_size": 0,
        "active_size": 0,
        "requested_size": 0,
        "stream": pool.stream,
        "segment_type": "small" if pool.is_small else "large",
        "segment_pool_id": pool.graph_id,
        "is_expandable": pool.expandable,
        "frames": [],
        "blocks": [],
    }


def _block(address: int, size: int, requested: int, state: str, frames: list[Frame]) -> dict[str, Any]:
    return {"address": address, "size": size, "requested_size": requested, "state": state, "frames": frames}
