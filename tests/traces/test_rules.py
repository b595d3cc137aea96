import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from traces.trace_builders import (
    CAUSALITY,
    IN_PAST,
    METADATA,
    NCCL,
    OVERLAP,
    POPULATED,
    SEQUENCE,
    backward,
    call,
    check,
    collective,
    event,
    kernel,
    sound_events,
    sync,
    wait,
    write,
)

from torch_fake.traces import RULES, Rule, Skipped, check_trace, register_rule, validate_trace


@pytest.fixture
def tally(tmp_path):
    """(checked, skipped, violations) of one rule."""

    def run(rule, *events):
        result = check(tmp_path, events).rules[rule]
        return result.checked, sum(result.skipped.values()), len(result.violations)

    return run


def test_a_sound_trace_passes_and_every_rule_checks_it(tmp_path):
    report = check(tmp_path, sound_events())
    assert report.passed
    assert {name: result.checked for name, result in report.rules.items()} == dict.fromkeys(
        [CAUSALITY, POPULATED, OVERLAP, IN_PAST, NCCL, SEQUENCE], 1
    )


@pytest.mark.parametrize(
    ("rule", "planted", "words"),
    [
        (CAUSALITY, [call(20, 300), kernel(20, 299.75)], "0.25 us before its cudaLaunchKernel"),
        (POPULATED, [wait(20, 300, -1)], "wait_on_cuda_event_record_corr_id=-1"),
        (OVERLAP, [call(20, 300), kernel(20, 305, dur=100), sync(21, 310, 5)], "still running for 90 us"),
        (IN_PAST, [wait(20, 300, 21), call(21, 310, "cudaEventRecord")], "10 us in the future"),
        (NCCL, [collective({**METADATA, "dtype": None})], "missing metadata: 'dtype'"),
        (SEQUENCE, [backward("MulBackward0", 0)], "shared by 2 backward ops: ['AddBackward0', 'MulBackward0']"),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_each_rule_finds_its_planted_fault_and_no_other_does(tmp_path, rule, planted, words, order):
    passed, violations = validate_trace(write(tmp_path, (sound_events() + planted)[::order]))
    assert not passed
    assert [violation.rule_name for violation in violations] == [rule]
    assert words in violations[0].message


class TestCausality:
    @pytest.mark.parametrize(
        ("call_cat", "name", "work_cat"),
        [
            ("Runtime", "cudaLaunchKernel", "Kernel"),
            ("cuda_runtime", "hipExtModuleLaunchKernel", "kernel"),
            ("cuda_runtime", "cudaLaunchKernelExC", "kernel"),
            ("cuda_driver", "cuLaunchKernelEx", "kernel"),
            ("cuda_runtime", "cudaMemcpyAsync", "gpu_memcpy"),
            ("Runtime", "cudaMemsetAsync", "Memset"),
        ],
    )
    def test_every_kind_of_launch(self, tally, call_cat, name, work_cat):
        launch = call(1, 100, name, call_cat)
        assert tally(CAUSALITY, launch, kernel(1, 99, cat=work_cat)) == (1, 0, 1)
        assert tally(CAUSALITY, launch, kernel(1, 100, cat=work_cat)) == (1, 0, 0)

    def test_each_kernel_of_a_graph(self, tally):
        kernels = [kernel(1, ts) for ts in (80, 90, 110)]
        assert tally(CAUSALITY, call(1, 100, "cudaGraphLaunch"), *kernels) == (3, 0, 2)

    def test_a_later_kernel_of_one_op(self, tally):
        assert tally(CAUSALITY, call(1, 100), kernel(1, 110), call(2, 200), kernel(2, 150)) == (2, 0, 1)

    def test_kernels_without_a_launch_are_skipped_with_the_reason(self, tmp_path):
        result = check(tmp_path, [kernel(1, 0), call(5, 100), kernel(6, 0), kernel(None, 0)]).rules[CAUSALITY]
        assert result.skipped == {"launched before profiling began": 1, "no launch in the trace": 2}

    def test_names_stay_short_and_printable(self, tmp_path):
        (violation,) = check(tmp_path, [call(1, 9), kernel(1, 0, name="\x1b[2J\n" + "x" * 5000)]).violations
        assert violation.message.isprintable()
        assert len(violation.message) < 300


class TestPopulated:
    def unknown(self, correlation=20, ts=300, **fields):
        return wait(correlation, ts, -1, record_stream=-1, **fields)

    def test_an_event_from_before_profiling_is_no_fault(self, tally):
        assert tally(POPULATED, call(20, 299, "cudaStreamWaitEvent"), self.unknown()) == (0, 1, 0)

    def test_an_event_seen_earlier_must_be_known(self, tally):
        assert tally(POPULATED, *sound_events(), self.unknown(event_id=9)) == (2, 0, 1)
        assert tally(POPULATED, *sound_events(), self.unknown(event_id=10)) == (1, 1, 0)
        assert tally(POPULATED, *sound_events(), self.unknown(5, 50, event_id=9)) == (1, 1, 0)

    @pytest.mark.parametrize(
        ("name", "kind", "expected"),
        [
            ("cudaStreamWaitEvent", "Stream Wait Event", (1, 0, 1)),
            ("cudaEventSynchronize", "Event Sync", (1, 0, 1)),
            ("cudaEventQuery", "Event Sync", (0, 1, 0)),
        ],
    )
    def test_a_wait_right_after_a_record(self, tally, name, kind, expected):
        calls = [call(18, 290, "cudaEventRecord"), call(19, 295, "cudaStreamIsCapturing"), call(20, 299, name)]
        assert tally(POPULATED, *calls, self.unknown(kind=kind)) == expected

    def test_a_record_that_another_wait_names_is_no_evidence(self, tally):
        calls = [call(19, 290, "cudaEventRecord"), call(20, 299, "cudaStreamWaitEvent")]
        assert tally(POPULATED, *calls, self.unknown(), wait(21, 400, 19, event_id=10)) == (1, 1, 0)

    def test_an_invalid_id_without_the_profilers_excuse(self, tally):
        assert tally(POPULATED, wait(20, 300, -1, record_stream=None)) == (1, 0, 1)

    def test_a_missing_field_is_a_fault_only_if_the_profiler_writes_it(self, tally):
        assert tally(POPULATED, wait(20, 300, None)) == (0, 1, 0)
        assert tally(POPULATED, *sound_events(), wait(20, 300, None)) == (2, 0, 1)


class TestOverlap:
    @pytest.mark.parametrize(
        ("events", "violations"),
        [
            pytest.param([call(1, 0), kernel(1, 5, dur=100)], 0, id="running when the sync starts"),
            pytest.param([call(1, 0), kernel(1, 5, dur=146)], 0, id="within rounding"),
            pytest.param([call(1, 0), kernel(1, 5, dur=147)], 1, id="running when it ends"),
            pytest.param([call(1, 0), kernel(1, 500)], 1, id="not even started"),
            pytest.param([call(1, 0), kernel(0, 500)], 1, id="launched before profiling"),
            pytest.param([call(1, 0), kernel(1, 5, dur=200, cat="gpu_memcpy")], 1, id="a copy"),
            pytest.param([kernel(None, 5, dur=200)], 1, id="no ids"),
            pytest.param([call(9, 60), kernel(9, 70, dur=200)], 0, id="launched by another thread meanwhile"),
            pytest.param([call(1, 45, dur=20), kernel(1, 70, dur=200)], 0, id="launch still under way"),
            pytest.param([call(1, 0), kernel(1, 5, dur=200, stream=8)], 0, id="another stream"),
            pytest.param([call(1, 0), kernel(1, 5, dur=200, device=1)], 0, id="another device"),
        ],
    )
    def test_stream_sync(self, tally, events, violations):
        assert tally(OVERLAP, *events, sync(5, 50, 100)) == (1, 0, violations)

    @pytest.mark.parametrize(("where", "violations"), [({"stream": 8}, 1), ({"device": 1}, 0), ({"context": 2}, 0)])
    def test_a_device_sync_covers_its_context(self, tally, where, violations):
        device_sync = sync(5, 50, 100, "Context Sync", stream=-1)
        assert tally(OVERLAP, call(1, 0), kernel(1, 5, dur=200, **where), device_sync) == (1, 0, violations)

    def test_a_sync_call_that_names_no_stream_is_counted(self, tally):
        assert tally(OVERLAP, *sound_events(), call(20, 300, "hipStreamSynchronize")) == (1, 1, 0)

    @settings(derandomize=True, max_examples=150, deadline=None, database=None)
    @given(
        works=st.lists(st.tuples(*[st.integers(0, 40)] * 3, st.sampled_from([7, 8])), max_size=8),
        syncs=st.lists(st.tuples(*[st.integers(0, 80)] * 2, st.sampled_from([7, 8, -1])), max_size=5),
    )
    def test_agrees_with_comparing_every_pair(self, tmp_path_factory, works, syncs):
        events = []
        for number, (launched, delay, duration, stream) in enumerate(works):
            events += [call(number, launched, dur=0), kernel(number, launched + delay, duration, stream)]
        for start, duration, stream in syncs:
            events.append(sync(100, start, duration, "Context Sync" if stream < 0 else "Stream Sync", stream))
        expected = [
            f"at ts={start} (device=0, stream={scope})"
            for start, length, scope in syncs
            if any(
                scope in (-1, stream) and launched <= start and launched + delay + duration > start + length + 1
                for launched, delay, duration, stream in works
            )
        ]
        violations = check(tmp_path_factory.getbasetemp(), events).violations
        assert all(place in violation.message for place, violation in zip(expected, violations, strict=True))


class TestInPast:
    @pytest.mark.parametrize("name", ["cudaEventRecordWithFlags_ptsz", "cuEventRecord", "hipEventRecord"])
    def test_every_spelling_of_a_record(self, tally, name):
        assert tally(IN_PAST, call(1, 100, name), wait(2, 100, 1)) == (1, 0, 0)
        assert tally(IN_PAST, call(1, 101, name), wait(2, 100, 1, "Event Sync")) == (1, 0, 1)

    def test_an_external_id_is_not_a_correlation_id(self, tally):
        record = call(5, 100, "cudaEventRecord")
        record["args"]["External id"] = 7
        assert tally(IN_PAST, record, wait(9, 200, 7)) == (1, 0, 1)
        assert tally(IN_PAST, record, wait(6, 150, 7), call(7, 160, "cudaEventRecord")) == (1, 0, 1)

    def test_an_id_of_another_kind_of_call(self, tally):
        assert tally(IN_PAST, call(1, 100, "cudaMalloc"), wait(2, 200, 1)) == (1, 0, 1)

    def test_a_record_from_before_profiling_is_no_fault(self, tally):
        assert tally(IN_PAST, call(5, 100), wait(6, 200, 4)) == (0, 1, 0)


class TestNccl:
    def test_an_older_profiler_writes_no_metadata(self, tally):
        assert tally(NCCL, collective({}), collective({"External id": 3})) == (0, 2, 0)

    def test_a_newer_one_must(self, tally):
        assert tally(NCCL, collective({}), collective(METADATA)) == (2, 0, 1)
        assert tally(NCCL, collective({"Record function id": 0})) == (1, 0, 1)

    @pytest.mark.parametrize("field", METADATA)
    def test_each_field_is_needed(self, tally, field):
        assert tally(NCCL, collective({key: METADATA[key] for key in METADATA if key != field})) == (1, 0, 1)


class TestSequenceNumbers:
    @pytest.mark.parametrize(
        "second",
        [backward("AddBackward0", 3), backward("MulBackward0", 3, thread=2), backward("MulBackward0", 3, pid=101)],
        ids=["retain_graph", "another forward thread", "another process"],
    )
    def test_sound_reuse(self, tally, second):
        assert tally(SEQUENCE, backward("AddBackward0", 3), second) == (2, 0, 0)

    @pytest.mark.parametrize("number", [-1, 2**64 - 1, None])
    def test_nodes_without_a_number(self, tally, number):
        assert tally(SEQUENCE, backward("A", number), backward("B", number)) == (0, 0, 0)

    def test_old_profilers_without_evaluate_function(self, tally):
        def op(name, thread):
            return event("Operator", name, 0, 1, {"Sequence number": 3, "Fwd thread id": thread})

        assert tally(SEQUENCE, op("aten::add", 0), op("AddBackward", 1)) == (1, 0, 0)
        assert tally(SEQUENCE, op("MmBackward", 1), op("AddBackward", 1)) == (2, 0, 1)


def test_ranks_merged_into_one_file_raise_no_false_alarm(tmp_path):
    other_rank = [
        call(10, 50, pid=101),
        {**kernel(10, 60, dur=900), "pid": 1000},
        call(11, 70, "cudaMalloc", pid=101),
    ]
    report = check(tmp_path, sound_events() + other_rank)
    assert report.violations == []
    assert report.rules[CAUSALITY].skipped == {"several processes use the id": 2}


class TestOwnRules:
    @pytest.fixture(autouse=True)
    def restore_table(self):
        built_in = dict(RULES)
        yield
        RULES.clear()
        RULES.update(built_in)

    def test_a_registered_rule_runs_and_is_counted(self, tmp_path):
        @register_rule
        def short_kernels(trace):
            yield from ("too long" if work.end - work.start > 20 else None for work in trace.work)
            yield Skipped("no reason")

        report = check(tmp_path, [*sound_events(), kernel(99, 900)])
        assert [str(violation) for violation in report.violations] == ["short_kernels: too long"]
        assert (report.rules["short_kernels"].checked, report.rules["short_kernels"].skipped) == (2, {"no reason": 1})

    def test_a_rule_can_ask_for_whole_events(self, tmp_path):
        counter = {"ph": "C", "cat": "memory", "ts": 0.1, "args": {"address": 2**64 - 1, "shares": [0.1]}}
        seen = []

        @register_rule(categories="memory")
        def look(trace):
            seen.extend(trace.raw["memory"])
            yield None

        check(tmp_path, [*sound_events(), counter])
        assert seen == [counter]

    def test_a_rule_that_yields_a_bool_is_refused(self, tmp_path):
        with pytest.raises(TypeError, match="rule mine yielded False"):
            check_trace(write(tmp_path, []), {"mine": Rule(lambda trace: [False])})
