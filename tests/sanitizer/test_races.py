"""Each program takes `fixed`: without it there is a race of the stated kind, with it there is none."""

import pytest
import torch
from capped import within_caps
from torch import cuda, nn

from torch_fake import FakeTensorMode
from torch_fake.cli import main
from torch_fake.sanitizer import CUDASanitizer, CUDASanitizerErrors, enable_cuda_sanitizer

PROGRAMS = {}


def racy(kind):
    def register(program):
        PROGRAMS[program.__name__] = program, kind
        return program

    return register


def settled(*shape, **options):
    tensor = torch.randn(shape, device="cuda", **options)
    cuda.synchronize()
    return tensor


@racy("streams")
def read_after_write(fixed):
    x, side = torch.randn(8, device="cuda"), cuda.Stream()
    if fixed:
        side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        x + 1


@racy("streams")
def write_after_read(fixed):
    x, side = settled(8), cuda.Stream()
    with cuda.stream(side):
        x.sum()
        done = side.record_event()
    if fixed:
        done.wait()
    x.zero_()


@racy("streams")
def event_recorded_too_early(fixed):
    x, side, ready = settled(8), cuda.Stream(), cuda.Event()
    ready.record()
    x.add_(1)
    if fixed:
        ready.record()
    side.wait_event(ready)
    with cuda.stream(side):
        x.mul_(2)


@racy("streams")
def overlapping_views(fixed):
    x = settled(8)
    x[:5].zero_()
    with cuda.stream(cuda.Stream()):
        x[5 if fixed else 4 :].zero_()


@racy("streams")
def columns(fixed):
    x = settled(2**16, 2**16)
    x[:, ::2].zero_()
    with cuda.stream(cuda.Stream()):
        x.t()[7 if fixed else 6].zero_()


@racy("streams")
def the_write_of_zeros_like(fixed):
    x = torch.randn(8, device="cuda")
    with cuda.stream(cuda.Stream()):
        made = (torch.empty_like if fixed else torch.zeros_like)(x)  # neither reads x
    made.fill_(1)


@racy("streams")
def item_waits_for_its_own_stream_only(fixed):
    x, side = torch.ones(8, device="cuda"), cuda.Stream()
    with cuda.stream(cuda.current_stream() if fixed else side):
        torch.ones((), device="cuda").item()
    with cuda.stream(side):
        x + 1


@racy("streams")
def only_a_blocking_copy_waits(fixed):
    x = torch.randn(8, device="cuda")
    x.to("cpu", non_blocking=not fixed)
    with cuda.stream(cuda.Stream()):
        x.zero_()


@racy("streams")
def backward_runs_on_the_forward_stream(fixed):
    weight, other, side = settled(8, requires_grad=True), settled(8), cuda.Stream()
    with cuda.stream(side):
        loss = (weight * other).sum()
        cuda.synchronize()
        loss.backward()
    if fixed:
        side.synchronize()
    weight.grad.zero_()


@racy("reuse")
def freed_while_another_stream_reads(fixed):
    x, side = settled(1024), cuda.Stream()
    with cuda.stream(side):
        x.sum()
    if fixed:
        x.record_stream(side)
    del x
    torch.zeros(1024, device="cuda")


@racy("reuse")
def a_new_block_still_busy_on_its_own_stream(fixed):
    torch.zeros(1024, device="cuda")
    x, side = torch.empty(1024, device="cuda"), cuda.Stream()
    if fixed:
        side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        x.zero_()


@racy("host")
def pinned_source_overwritten(fixed):
    buffer = torch.randn(8).pin_memory()
    buffer.cuda(non_blocking=True)
    buffer.sum()  # reading beside a read is fine
    if fixed:
        cuda.current_stream().synchronize()
    buffer.zero_()


@racy("host")
def download_read_too_soon(fixed):
    result = torch.ones(8, device="cuda").to("cpu", non_blocking=True)
    if fixed:
        cuda.current_stream().record_event().synchronize()
    result.tolist()


def prefetch(waits, records):
    model, side = nn.Linear(256, 256).cuda(), cuda.Stream()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        with cuda.stream(side):
            batch = torch.randn(64, 256).pin_memory().cuda(non_blocking=True)
        if waits:
            cuda.current_stream().wait_stream(side)
        if records:
            batch.record_stream(cuda.current_stream())
        model(batch).sum().backward()
        optimizer.step()


@racy("streams")
def prefetcher_without_wait(fixed):
    prefetch(waits=fixed, records=True)


@racy("reuse")
def prefetcher_without_record_stream(fixed):
    prefetch(waits=True, records=fixed)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_race_is_caught(name):
    program, kind = PROGRAMS[name]
    with CUDASanitizer(), pytest.raises(CUDASanitizerErrors) as caught:
        program(fixed=False)
    assert [error.kind for error in caught.value.errors] == [kind]


@pytest.mark.parametrize("name", PROGRAMS)
def test_its_fixed_twin_is_clean(name):
    with CUDASanitizer() as sanitizer:
        PROGRAMS[name][0](fixed=True)
    assert sanitizer.errors == []


def test_a_model_spread_over_streams_and_gpus_is_clean():
    with CUDASanitizer() as sanitizer:
        first, second, side = nn.Linear(8, 8).cuda(0), nn.Linear(8, 8).cuda(1), cuda.Stream()
        for _ in range(3):
            side.wait_stream(cuda.current_stream())
            with cuda.stream(side):
                hidden = first(torch.randn(4, 8, device="cuda"))
            cuda.current_stream().wait_stream(side)
            second(hidden.relu().cuda(1)).sum().backward()
            torch.optim.SGD([*first.parameters(), *second.parameters()]).step()
    assert sanitizer.errors == []


def test_a_report_has_both_sides_the_allocation_and_the_remedy():
    with CUDASanitizer(), pytest.raises(CUDASanitizerErrors) as caught:
        write_after_read(fixed=False)
    report = str(caught.value)
    assert "aten.zero_.default writes self (float32[8] on cuda:0, bytes 0 to 32) on the default stream" in report
    assert "aten.sum.default reads self" in report
    for line in ("x.zero_()", "x.sum()", "tensor = torch.randn(shape", "later.wait_stream(earlier)"):
        assert line in report


def test_enabling_covers_modes_entered_later_until_it_is_disabled():
    sanitizer = enable_cuda_sanitizer()
    try:
        with FakeTensorMode(), pytest.raises(CUDASanitizerErrors):
            read_after_write(fixed=False)
    finally:
        sanitizer.disable()
    with FakeTensorMode():
        read_after_write(fixed=False)
    assert len(sanitizer.errors) == 1
    (second := enable_cuda_sanitizer()).disable()
    assert second.errors == []


def interleaved_strides(side):
    x = torch.empty(2**34, device="cuda")
    x[::4].zero_()
    with cuda.stream(side):
        x[1::6].zero_()


def many_elements(side):
    x = torch.empty(20_000, device="cuda")
    for column in range(10_000):
        x[2 * column].zero_()
    with cuda.stream(side):
        for column in range(10_000):
            x[2 * column + 1].zero_()


@pytest.mark.parametrize("program", [interleaved_strides, many_elements])
def test_disjoint_views_are_told_apart_under_caps(program):
    def check():
        with CUDASanitizer():
            program(cuda.Stream())

    within_caps(check, cpu_seconds=15)


@pytest.mark.parametrize(("wait", "status"), [("pass", 1), ("torch.cuda.synchronize()", 0)])
def test_the_command_reports_each_distinct_race_once(tmp_path, capsys, wait, status):
    script = tmp_path / "loop.py"
    script.write_text(
        "import torch\n"
        "kept = []\n"
        "for _ in range(5):\n"
        "    kept.append(torch.ones(4, device='cuda'))\n"
        f"    {wait}\n"
        "    with torch.cuda.stream(torch.cuda.Stream()):\n"
        "        kept[-1].add_(1)\n"
    )
    assert main(["run", "--sanitize", str(script)]) == status
    assert ("Race 1 of 1" if status else "No races") in capsys.readouterr().err
