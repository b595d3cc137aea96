import threading

import pytest
import torch
from cuda_recording import logged
from torch.utils.checkpoint import checkpoint

from torch_fake import FakeTensorMode


def leaf():
    return torch.empty(3, device="cuda", requires_grad=True)


def test_current_stream(mode):
    default, side, far = torch.cuda.current_stream(), torch.cuda.Stream(), torch.Stream("cuda:1", priority=-1)
    assert default == torch.cuda.default_stream() == torch.accelerator.current_stream() != side
    assert isinstance(side, torch.cuda.Stream) and isinstance(side, torch.Stream) and far.priority == -1
    with torch.cuda.stream(side):
        with far:
            assert torch.cuda.current_stream() == far and torch.cuda.current_stream(0) == side
        assert torch.cuda.current_stream() == side and len({side, torch.cuda.current_stream()}) == 1
    assert (torch.cuda.current_stream(), torch.cuda.current_stream(1).stream_id) == (default, 0)
    assert torch.cuda.ExternalStream(0xABC0).cuda_stream == 0xABC0
    assert torch.Stream("cpu").device.type == "cpu"


def test_streams_come_from_a_pool_of_32(mode):
    streams = [torch.cuda.Stream() for _ in range(33)]
    assert len(set(streams)) == 32 and streams[32] == streams[0]


def test_each_thread_has_its_own_current_stream(mode):
    seen = []

    def look():
        with mode:
            seen.append(mode.machine.current_stream(0).id)

    with torch.cuda.Stream():
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
    assert seen == [0]


def test_listener_hears_explicit_ordering(mode):
    side, event, tensor = torch.cuda.Stream(), torch.Event(), leaf()
    with logged(mode) as log:
        event.wait(), event.synchronize()  # never recorded
        side.wait_stream(torch.cuda.current_stream())
        event.record(side), event.wait(), event.query(), side.synchronize(), torch.accelerator.synchronize(1)
        tensor.record_stream(side)
    id = side.stream_id
    assert log.entries == [
        ("WAIT", id, 0), ("WAIT", 0, id), ("EVENT_SYNC", id, "query"), ("SYNC", id, "synchronize"), ("DEVICE_SYNC", 1),
        ("KEEP", id),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("program", "waits"),
    [
        (lambda x: x[0].item(), True),
        (lambda x: x.tolist(), True),
        (lambda x: x.nonzero(), True),
        (lambda x: x[x > 0], True),
        (lambda x: x.cpu(), True),
        (lambda x: x.copy_(torch.ones(3)), True),
        (lambda x: torch.empty(3).copy_(x, non_blocking=True), True),
        (lambda x: torch.empty(3, pin_memory=True).copy_(x, non_blocking=True), False),
        (lambda x: x.to("cpu", non_blocking=True), False),
        (lambda x: x.copy_(torch.ones(3), non_blocking=True), False),
        (lambda x: x.to("cuda:1"), False),
        (lambda x: x.__setitem__(x > 0, 2), False),
        (lambda x: x.__setitem__(slice(2), 2), False),
        (lambda x: (x * torch.tensor(2)).sum(), False),
        (lambda x: torch.ones(()).item(), False),
    ],
)
def test_ops_that_make_the_host_wait(mode, program, waits):
    for _ in range(2):
        tensor = torch.ones(3, device="cuda")
        with logged(mode) as log:
            program(tensor)
        assert bool(log.of_kind("SYNC")) is waits


def test_sync_debug_mode(mode):
    tensor = torch.ones((), device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
        tensor.item()
    torch.cuda.set_sync_debug_mode(0)
    assert tensor.item() == 1


def test_backward_runs_on_forward_streams(mode):
    side, weight, seen = torch.cuda.Stream(), leaf(), []
    first = weight.tanh()
    with torch.cuda.stream(side):
        second = first.sigmoid()
    second.register_hook(lambda grad: seen.append(torch.cuda.current_stream()))
    loss = (second * first).sum()
    with logged(mode) as log:
        loss.backward()
    id = side.stream_id
    expected = [("WAIT", id, 0), ("sigmoid_backward", id), ("WAIT", 0, id), ("add", 0), ("tanh_backward", 0)]
    assert [entry for entry in log.entries if entry in expected][:5] == expected
    assert seen == [side] and log.entries[-1] == ("WAIT", 0, id) and log.of_kind("KEEP") == [(id,), (0,)]
    assert torch.cuda.current_stream().stream_id == 0


def test_backward_called_on_a_side_stream(mode):
    side, loss = torch.cuda.Stream(), leaf().tanh().sum()
    with logged(mode) as log, torch.cuda.stream(side):
        loss.backward()
        assert torch.cuda.current_stream() == side
    assert log.of_kind("WAIT") == [(0, side.stream_id), (side.stream_id, 0)] and ("tanh_backward", 0) in log.entries


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoint_recomputes_on_its_stream(mode, reentrant):
    side, input = torch.cuda.Stream(), leaf().tanh()
    with torch.cuda.stream(side):
        output = checkpoint(torch.sigmoid, input, use_reentrant=reentrant)
    with logged(mode) as log:
        output.sum().backward()
    assert {("sigmoid", side.stream_id), ("sigmoid_backward", side.stream_id), ("tanh_backward", 0)} <= set(log.entries)


def test_failed_backward_restores_the_stream():
    with FakeTensorMode():
        with torch.cuda.Stream():
            output = leaf().tanh()
        output.register_hook(lambda grad: (torch.cuda.current_stream(), 1 / 0))
        with pytest.raises(ZeroDivisionError):
            output.sum().backward()
        assert torch.cuda.current_stream().stream_id == 0


class NamedStream(torch.cuda.Stream):
    def __new__(cls, name, **options):
        return super().__new__(cls, **options)

    def __init__(self, name, **options):
        super().__init__()
        self.name, self.waits = name, 0

    def synchronize(self):
        self.waits += 1
        super().synchronize()


class Timer(torch.cuda.Event):
    def __new__(cls):
        return super().__new__(cls, enable_timing=True)


def test_subclasses_of_streams_and_events(mode):
    stream, start, end = NamedStream("copies", device=1, priority=-1), Timer(), Timer()
    with logged(mode) as log, torch.cuda.stream(stream):
        assert torch.cuda.current_stream() == stream
        torch.ones(2, device="cuda").record_stream(stream)
        start.record(), stream.record_event(end), stream.synchronize()
    assert isinstance(stream, NamedStream) and (stream.name, stream.waits, stream.priority) == ("copies", 1, -1)
    assert log.of_kind("SYNC") == [(stream.stream_id, "synchronize")] and log.of_kind("KEEP") == [(stream.stream_id,)]
    assert isinstance(end, Timer) and end.device == stream.device == torch.device("cuda:1")
    assert f"{start.elapsed_time(end)}" == "?"
    assert isinstance(torch.cuda.ExternalStream(0xABC0), torch.cuda.ExternalStream)
