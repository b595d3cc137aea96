"""The built-in rules. Their names are those of `torch.profiler._trace_validator`."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from torch_fake.traces.events import RECORD_ID_FIELD, Call, GpuActivity, Label, Sync, Trace
from torch_fake.traces.queues import Queues
from torch_fake.traces.registry import Skipped, Verdict, register_rule

# Profilers that write whole microseconds round "ts" and "dur" apart, so two ends can be off by one.
_ROUNDING_US = 1.0

_LAUNCHED_EARLIER = Skipped("launched before profiling began")
_NO_LAUNCH = Skipped("no launch in the trace")
_RECORDED_EARLIER = Skipped("event not recorded since profiling began")
_OLDER_PROFILER = Skipped("this profiler version does not write the fields")
_NO_SYNC_RECORD = Skipped("no cuda_sync event names the stream")
_NO_RECORD_ID = Skipped("no record id")
_AMBIGUOUS = Skipped("several processes use the id")


@register_rule
def _check_gpu_kernel_causality(trace: Trace) -> Iterator[Verdict]:
    """No kernel, memcpy or memset starts before the call that launched it."""
    for work in trace.work:
        launch = trace.call(work.correlation)
        if launch is None:
            yield _LAUNCHED_EARLIER if trace.predates_profiling(work.correlation) else _NO_LAUNCH
        elif work.start < launch.start:
            yield (
                f"GPU {_describe_work(work)} starts at ts={_us(work.start)}, {_us(launch.start - work.start)} us "
                f"before its {_plain(launch.name)} at ts={_us(launch.start)}"
            )
        else:  # the earliest call with the id may be another process's
            yield _AMBIGUOUS if work.correlation in trace.ambiguous_ids else None


@register_rule
def _check_stream_wait_corr_id_populated(trace: Trace) -> Iterator[Verdict]:
    """A wait for an event that was recorded during the trace names the call that recorded it."""
    waits = sorted(_event_waits(trace), key=lambda wait: wait.start)
    if all(wait.record_id is None for wait in waits):
        yield from (_OLDER_PROFILER for _ in waits)
        return
    after_record = _calls_after_unclaimed_records(trace, waits)
    recorded_events: set[tuple[Label, int]] = set()
    for wait in waits:
        event = (wait.stream.process, wait.event_id or 0)
        if wait.record_id is None:
            yield f"{_describe_sync(wait)} has no {RECORD_ID_FIELD}, though other waits in the trace do"
        elif wait.record_id >= 0:
            if event[1] > 0:
                recorded_events.add(event)
            yield None
        else:
            yield _judge_unknown_record(trace, wait, event in recorded_events, wait.correlation in after_record)


@register_rule
def _check_stream_sync_overlap(trace: Trace) -> Iterator[Verdict]:
    """When a stream or device sync returns, the work queued before it began has ended."""
    queues = Queues(trace)
    for sync in trace.syncs:
        if sync.kind in ("Stream Sync", "Context Sync"):
            work = queues.last_to_end(sync)
            if work is not None and work.end - sync.end > _ROUNDING_US:
                yield (
                    f"{_describe_sync(sync)} ends at ts={_us(sync.end)}, but {_describe_work(work)}, "
                    f"queued before it, is still running for {_us(work.end - sync.end)} us more"
                )
            else:
                yield None
    described = {sync.correlation for sync in trace.syncs}
    for correlation, call in trace.calls.items():
        if ("StreamSynchronize" in call.name or "DeviceSynchronize" in call.name) and correlation not in described:
            yield _NO_SYNC_RECORD


@register_rule
def _check_stream_wait_corr_id_in_past(trace: Trace) -> Iterator[Verdict]:
    """The call that a wait names is an event record, made no later than the wait."""
    for wait in _event_waits(trace):
        record = trace.call(wait.record_id)
        if wait.record_id is None or wait.record_id < 0:
            yield _NO_RECORD_ID
        elif wait.record_id in trace.ambiguous_ids:
            yield _AMBIGUOUS
        elif trace.predates_profiling(wait.record_id):
            yield _RECORDED_EARLIER
        elif fault := _record_fault(wait, record):
            yield f"{_describe_sync(wait)} waits for correlation={wait.record_id}, {fault}"
        else:
            yield None


@register_rule
def _check_nccl_metadata(trace: Trace) -> Iterator[Verdict]:
    """Each collective gives its name, dtype, message sizes and group size."""
    expected = any(collective.expects_metadata for collective in trace.collectives)
    for collective in trace.collectives:
        if not expected:
            yield _OLDER_PROFILER
        elif collective.missing:
            name = f" ({_plain(str(collective.name))})" if collective.name else ""
            missing = ", ".join(map(repr, collective.missing))
            yield f"'record_param_comms'{name} at ts={_us(collective.start)} is missing metadata: {missing}"
        else:
            yield None


@register_rule
def _check_backward_seq_id_uniqueness(trace: Trace) -> Iterator[Verdict]:
    """A sequence number of one forward thread belongs to one backward op, which may run many times."""
    runs: defaultdict[tuple[Label, Label, int], list[str]] = defaultdict(list)
    for op in trace.backward_ops:
        runs[op.process, op.forward_thread, op.sequence_number].append(op.name)
    for (_, thread, number), names in runs.items():
        distinct = sorted(set(names))
        if len(distinct) > 1:
            owner = "" if thread is None else f" of forward thread {thread!a}"
            yield f"Sequence number {number}{owner} is shared by {len(distinct)} backward ops: {distinct!a:.400}"
        else:
            yield None
        yield from (None for _ in names[1:])


def _event_waits(trace: Trace) -> list[Sync]:
    return [sync for sync in trace.syncs if sync.kind in ("Stream Wait Event", "Event Sync")]


def _judge_unknown_record(trace: Trace, wait: Sync, was_recorded: bool, follows_record: bool) -> Verdict:
    """An id of -1 is right for an event recorded before profiling began, or never, so a fault takes evidence."""
    fault = f"{_describe_sync(wait)} has invalid {RECORD_ID_FIELD}={wait.record_id}"
    call = trace.call(wait.correlation)
    is_poll = call is not None and "Query" in call.name
    if wait.record_stream is not None and wait.record_stream >= 0:
        return f"{fault}, though the profiler saw the event recorded on stream {wait.record_stream}"
    if was_recorded:
        return f"{fault}, though event {wait.event_id} was recorded earlier in the trace"
    if follows_record and not is_poll:
        return f"{fault}, though it directly follows an event record that no wait names"
    # A profiler that missed the record says so with wait_on_stream=-1.
    return fault if wait.record_stream is None and not is_poll else _RECORDED_EARLIER


def _calls_after_unclaimed_records(trace: Trace, waits: list[Sync]) -> set[int]:
    """`wait_stream` records an event and waits for it at once: find the calls that stand where its wait would."""
    claimed = {wait.record_id for wait in waits}
    if not any(record_id is not None and record_id < 0 for record_id in claimed):
        return set()
    ids = sorted(correlation for correlation, call in trace.calls.items() if "Captur" not in call.name)
    return {
        following
        for record, following in pairwise(ids)
        if "EventRecord" in trace.calls[record].name and record not in claimed
    }


def _record_fault(wait: Sync, record: Call | None) -> str | None:
    if record is None:
        return "but there is no matching cudaEventRecord in the trace"
    # A graph can hold event record nodes.
    if "EventRecord" not in record.name and "GraphLaunch" not in record.name:
        return f"which is a {_plain(record.name)}: there is no matching cudaEventRecord"
    if record.start > wait.start:
        return f"a {_plain(record.name)} {_us(record.start - wait.start)} us in the future"
    return None


def _describe_work(work: GpuActivity) -> str:
    where = f"correlation={work.correlation}, device={work.stream.device!a}, stream={work.stream.id!a}"
    return f"{work.kind} '{_plain(work.name)}' ({where})"


def _describe_sync(sync: Sync) -> str:
    return f"'{sync.kind}' at ts={_us(sync.start)} (device={sync.stream.device!a}, stream={sync.stream.id!a})"


def _plain(name: str) -> str:
    """A name from the file, short and safe to print: kernel names run to kilobytes."""
    return ascii(name[:100])[1:-1] + ("..." if len(name) > 100 else "")


def _us(time: float) -> str:
    return f"{time:.3f}".rstrip("0").removesuffix(".")
