"""Backward slicing: the steps, and the rows of each, on which some bytes of a storage depend."""

from __future__ import annotations

import heapq

from torch_fake.deferred.steps import History, Region, Span, Step

# A draw that is not exact has a generator for each block of rows, of about this many elements.
BLOCK = 1 << 16
_RUN_WHOLE_BYTES = 1 << 24


def rows_per_block(step: Step, axis: int) -> int:
    target = step.targets[0]
    return max(BLOCK // (target.numel // target.shape[axis]), 1)


class Slice:
    """With `exact` a step runs whole unless that is wasteful: a kernel may round a tensor's last elements otherwise."""

    def __init__(self, *, exact: bool) -> None:
        self.exact = exact
        self.steps: list[tuple[Step, Span | None]] = []  # the latest first
        self.needed: dict[History, Span] = {}  # at the time that the walk has reached; in the end, before any step
        self.extents: dict[History, Span] = {}  # all that is touched
        self._queue: list[tuple[int, Step]] = []
        self._queued: set[int] = set()

    def require(self, history: History, span: Span, time: float) -> None:
        if span.size:
            self.needed[history] = span.hull(self.needed.get(history))
            self._touch(history, span)
            self._visit(history.writer_before(time))

    def include(self, step: Step, rows: Span | None) -> None:
        inputs, made = step.regions(rows)
        self.steps.append((step, rows))
        for region in [*made.values(), *(inputs[index] for index in step.written)]:
            self._touch(region.history, region.span)
            self._overwrite(region)
        for index in step.read:
            self.require(inputs[index].history, inputs[index].span, step.time)

    def complete(self) -> Slice:
        while self._queue:
            _, step = heapq.heappop(self._queue)
            wanted = [self.needed.get(each.history, Span(0, 0)).overlap(each.span) for each in step.targets]
            if step.run is not None and any(span.size for span in wanted):
                self.include(step, self._rows(step, wanted[0]))
            for target in step.targets:
                if target.history in self.needed:
                    self._visit(target.history.writer_before(step.time))
        return self

    def _visit(self, step: Step | None) -> None:
        if step is not None and step.time not in self._queued:
            self._queued.add(step.time)
            heapq.heappush(self._queue, (-step.time, step))

    def _touch(self, history: History, span: Span) -> None:
        if span.size:
            self.extents[history] = span.hull(self.extents.get(history))

    def _overwrite(self, region: Region) -> None:
        if region.is_dense and region.history in self.needed:
            rest = self.needed[region.history] = self.needed[region.history].without(region.span)
            if not rest.size:
                del self.needed[region.history]

    def _rows(self, step: Step, wanted: Span) -> Span | None:
        axis, draw = step.axis, step.draw
        if axis is None or (draw is not None and is_exact(step, self.exact)):
            return None
        target = step.targets[0]
        if draw is None and self.exact and target.span.size <= max(2 * wanted.size, _RUN_WHOLE_BYTES):
            return None
        unit = 1 if draw is None else rows_per_block(step, axis)
        nbytes, base = unit * target.meta.stride[axis] * target.meta.dtype.itemsize, target.span.start
        stop = min(-((base - wanted.stop) // nbytes) * unit, target.shape[axis])
        return Span((wanted.start - base) // nbytes * unit, stop)


def is_exact(step: Step, preferred: bool) -> bool:
    """Whether a draw gives eager's numbers. One into a DTensor never does."""
    assert step.draw is not None
    if step.draw.shard is not None:
        return False
    return preferred if step.draw.is_exact is None else step.draw.is_exact
