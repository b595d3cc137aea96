"""What the rules need of a trace: small records, the same for every profiler version. Times are in microseconds."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache
from sys import intern
from typing import Any, NamedTuple

from torch_fake.traces.reading import RawEvent, TraceError, TracePath, read_events

Label = int | str | None

COLLECTIVE_FIELDS = ("Collective name", "dtype", "In msg nelems", "Out msg nelems", "Group size")
RECORD_ID_FIELD = "wait_on_cuda_event_record_corr_id"

_WORK_KINDS = {
    "kernel": "kernel",
    "Kernel": "kernel",
    "gpu_memcpy": "memcpy",
    "Memcpy": "memcpy",
    "gpu_memset": "memset",
    "Memset": "memset",
}
_CALL_CATEGORIES = {
    "cuda_runtime",
    "Runtime",
    "cuda_driver",
    "xpu_runtime",
    "xpu_driver",
    "privateuse1_runtime",
    "privateuse1_driver",
}
_BACKWARD_PREFIX = "autograd::engine::evaluate_function:"
_NO_SEQUENCE_NUMBER = (-1, 2**64 - 1)


class Stream(NamedTuple):
    process: Label
    device: Label
    context: Label
    id: Label


@dataclass(slots=True)
class Call:
    """A call from the host into the CUDA or HIP runtime or driver."""

    name: str
    start: float
    end: float
    process: Label


@dataclass(slots=True)
class GpuActivity:
    """A kernel, memcpy or memset on the GPU."""

    kind: str
    name: str
    start: float
    end: float
    correlation: int | None
    stream: Stream


@dataclass(slots=True)
class Sync:
    """A "Stream Sync", "Context Sync", "Event Sync" or "Stream Wait Event". The last three fields describe the
    event waited for: None where the trace lacks the field, -1 where the profiler did not know."""

    kind: str
    start: float
    end: float
    correlation: int | None
    stream: Stream
    record_id: int | None
    record_stream: int | None
    event_id: int | None


@dataclass(slots=True)
class Collective:
    name: str | None
    start: float
    missing: tuple[str, ...]
    # Whether the event shows that its profiler writes the fields.
    expects_metadata: bool


@dataclass(slots=True)
class BackwardOp:
    name: str
    process: Label
    forward_thread: Label
    sequence_number: int


@dataclass
class Trace:
    event_count: int = 0
    # By correlation id; the earliest where several calls share one.
    calls: dict[int, Call] = field(default_factory=dict)
    # Correlation ids used by more than one process, as in a file merged from several ranks.
    ambiguous_ids: set[int] = field(default_factory=set)
    # Lower correlation ids belong to calls made before profiling began.
    first_correlation: float = -math.inf
    work: list[GpuActivity] = field(default_factory=list)
    syncs: list[Sync] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)
    backward_ops: list[BackwardOp] = field(default_factory=list)
    # Whole events by "cat", for the categories that a rule asked for.
    raw: dict[str, list[RawEvent]] = field(default_factory=dict)

    def call(self, correlation: int | None) -> Call | None:
        return None if correlation is None else self.calls.get(correlation)

    def predates_profiling(self, correlation: int | None) -> bool:
        return correlation is not None and correlation < self.first_correlation


def load_trace(path: TracePath, raw_categories: Collection[str] = ()) -> Trace:
    """Read the file once, keeping only what rules look at."""
    return _Builder(raw_categories).build(path)


class _Builder:
    def __init__(self, raw_categories: Collection[str]) -> None:
        self._trace = Trace(raw={category: [] for category in raw_categories})
        # Cached so that records share one object.
        self._shared_stream = cache(lambda *ids: Stream(*map(_label, ids)))
        self._shared_label = cache(_label)
        self._bare_backward_ops: list[BackwardOp] = []

    def build(self, path: TracePath) -> Trace:
        # One flat loop: it runs millions of times, and most events need no more than these few look-ups.
        raw = self._trace.raw
        adders = {
            **dict.fromkeys(_CALL_CATEGORIES, self._add_call),
            **dict.fromkeys(_WORK_KINDS, self._add_work),
            "cuda_sync": self._add_sync,
        }
        count = 0
        for count, event in enumerate(read_events(path), 1):
            try:
                if raw and event.get("cat") in raw:
                    raw[event["cat"]].append(_with_floats(event))
                if event.get("ph") != "X":
                    continue
                name = event.get("name") or ""
                args = event.get("args") or {}
                if type(args) is not dict:
                    raise ValueError(f'"args" is {args!a:.40}, not an object')
                if "cuda_sync_kind" in args:
                    self._add_sync(event, name, args)
                elif add := adders.get(event.get("cat", "")):
                    add(event, name, args)
                elif name == "record_param_comms":
                    self._add_collective(event, args)
                elif "Sequence number" in args or "seq_num" in args:
                    self._add_autograd_op(event, name, args)
            except (TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
                raise TraceError(path, f"event {count:,} ({event.get('name')!a:.80}) is malformed: {error}") from None
        return self._finish(count)

    def _finish(self, event_count: int) -> Trace:
        trace = self._trace
        trace.event_count = event_count
        trace.backward_ops = trace.backward_ops or self._bare_backward_ops
        sync_ids = [sync.correlation for sync in trace.syncs if sync.correlation is not None]
        trace.first_correlation = min([*trace.calls, *sync_ids], default=-math.inf)
        return trace

    def _add_call(self, event: RawEvent, name: str, args: RawEvent) -> None:
        correlation = _integer(args, "correlation")
        if correlation is None:
            return
        start, end = _span(event)
        call = Call(intern(name), start, end, self._shared_label(event.get("pid")))
        other = self._trace.calls.setdefault(correlation, call)
        if other is not call:
            if other.process != call.process:
                self._trace.ambiguous_ids.add(correlation)
            if start < other.start:
                self._trace.calls[correlation] = call

    def _add_work(self, event: RawEvent, name: str, args: RawEvent) -> None:
        start, end = _span(event)
        correlation, stream = _integer(args, "correlation"), self._stream(event, args)
        self._trace.work.append(GpuActivity(_WORK_KINDS[event["cat"]], intern(name), start, end, correlation, stream))

    def _add_sync(self, event: RawEvent, name: str, args: RawEvent) -> None:
        sync = Sync(
            intern(args.get("cuda_sync_kind") or name),
            *_span(event),
            correlation=_integer(args, "correlation"),
            stream=self._stream(event, args),
            record_id=_integer(args, RECORD_ID_FIELD),
            record_stream=_integer(args, "wait_on_stream"),
            event_id=_integer(args, "wait_on_cuda_event_id"),
        )
        self._trace.syncs.append(sync)

    def _add_collective(self, event: RawEvent, args: RawEvent) -> None:
        if event.get("cat") == "gpu_user_annotation":  # The profiler's bare copy on the GPU's timeline.
            return
        missing = tuple(key for key in COLLECTIVE_FIELDS if args.get(key) in (None, ""))
        # "Record function id" came to the profiler later than the collective's fields did.
        expects_metadata = len(missing) < len(COLLECTIVE_FIELDS) or "Record function id" in args
        start, _ = _span(event)
        self._trace.collectives.append(Collective(args.get("Collective name"), start, missing, expects_metadata))

    def _add_autograd_op(self, event: RawEvent, name: str, args: RawEvent) -> None:
        forward_thread = self._shared_label(args.get("Fwd thread id"))
        if name.startswith(_BACKWARD_PREFIX):
            ops, name = self._trace.backward_ops, name.removeprefix(_BACKWARD_PREFIX).strip()
        elif forward_thread and not self._trace.backward_ops:
            # Old profilers write no `evaluate_function` event. There, only a backward op has a forward thread.
            ops = self._bare_backward_ops
        else:
            return
        number = _integer(args, "Sequence number" if "Sequence number" in args else "seq_num")
        if number is not None and number not in _NO_SEQUENCE_NUMBER:
            ops.append(BackwardOp(intern(name), self._shared_label(event.get("pid")), forward_thread, number))

    def _stream(self, event: RawEvent, args: RawEvent) -> Stream:
        pid = event.get("pid")
        return self._shared_stream(
            pid, args.get("device", pid), args.get("context"), args.get("stream", event.get("tid"))
        )


def _span(event: RawEvent) -> tuple[float, float]:
    try:
        start = float(event["ts"])
        end = start + float(event.get("dur") or 0)
    except (KeyError, TypeError, ValueError):
        end = math.nan
    if not math.isfinite(end):
        raise ValueError(f'"ts" and "dur" must be numbers, not {event.get("ts")!a:.40} and {event.get("dur")!a:.40}')
    return start, end


def _integer(args: RawEvent, key: str) -> int | None:
    value = args.get(key)
    if type(value) is int or value is None:
        return value
    number = _label(value)
    if not isinstance(number, int):
        raise ValueError(f'"{key}" is {number!a:.40}, not an integer')
    return number


def _label(value: Any) -> Label:
    """An id, equal whether it was written 7, 7.0, "7" or "0x7"."""
    if type(value) is int or value is None:
        return value
    text = str(value)
    try:
        return int(text, 16) if text.startswith("0x") else int(text.removesuffix(".0"))
    except ValueError:
        return text


def _with_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_floats(item) for item in value]
    return float(value) if isinstance(value, Decimal) else value
