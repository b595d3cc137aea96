"""Find the work that a sync had to wait for, in logarithmic time."""

import math
from bisect import bisect_right
from collections import defaultdict
from functools import cached_property
from itertools import accumulate

from torch_fake.traces.events import GpuActivity, Stream, Sync, Trace


class Queues:
    """The GPU's work, by the stream or device that syncs name, in the order that the host queued it."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._queues: dict[tuple[str, Stream], tuple[list[float], list[GpuActivity]]] = {}

    def last_to_end(self, sync: Sync) -> GpuActivity | None:
        """Of the work in the sync's scope that was queued before it began, the one that ends last."""
        key = (sync.kind, sync.stream)
        if key not in self._queues:
            self._queues[key] = self._build(sync)
        queued_at, last_so_far = self._queues[key]
        count = bisect_right(queued_at, sync.start)
        return last_so_far[count - 1] if count else None

    def _build(self, sync: Sync) -> tuple[list[float], list[GpuActivity]]:
        streams = self._by_id.get((sync.stream.device, None if sync.kind == "Context Sync" else sync.stream.id), {})
        queue = [work for stream, works in streams.items() if self._same_owner(stream, sync.stream) for work in works]
        queue.sort(key=self._queued_at)
        return [self._queued_at(work) for work in queue], list(accumulate(queue, _later_to_end))

    @cached_property
    def _by_id(self) -> dict[tuple[object, object], dict[Stream, list[GpuActivity]]]:
        """Each stream's work, under (device, stream id) and under (device, None)."""
        by_stream = defaultdict(list)
        for work in self._trace.work:
            by_stream[work.stream].append(work)
        by_id: defaultdict[tuple[object, object], dict[Stream, list[GpuActivity]]] = defaultdict(dict)
        for stream, works in by_stream.items():
            by_id[stream.device, stream.id][stream] = by_id[stream.device, None][stream] = works
        return by_id

    def _same_owner(self, one: Stream, other: Stream) -> bool:
        # In a merged file, each rank may call its GPU device 0.
        if self._trace.ambiguous_ids and one.process != other.process:
            return False
        return one.context is None or other.context is None or one.context == other.context

    def _queued_at(self, work: GpuActivity) -> float:
        """A time by which the work was surely in its stream. Another thread may launch while a sync waits."""
        trace = self._trace
        if trace.predates_profiling(work.correlation):
            return -math.inf
        launch = trace.call(work.correlation)
        if launch is None or work.correlation in trace.ambiguous_ids:
            return work.start
        return min(launch.end, work.start)


def _later_to_end(one: GpuActivity, other: GpuActivity) -> GpuActivity:
    return other if other.end > one.end else one
