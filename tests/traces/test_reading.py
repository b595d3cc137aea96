import gzip
import json
import os
import pickle
import re
import threading
import tracemalloc

import pytest
from capped import within_caps
from traces.trace_builders import CAUSALITY, call, check, event, kernel, sound_events, write

from torch_fake.traces import TraceError, check_trace, validate_trace

EVENTS = [*sound_events(), call(20, 300), kernel(20, 299)]
TEXT = json.dumps({"schemaVersion": 1, "traceEvents": EVENTS, "traceName": "x"}, indent=2)
DATA = TEXT.encode()


def respelled(spell):
    def convert(value):
        if isinstance(value, dict):
            return {key: convert(item) for key, item in value.items()}
        return spell(value) if isinstance(value, int | float) else value

    # Only every other event, so that the two spellings have to match each other.
    return json.dumps([convert(event) if index % 2 else event for index, event in enumerate(EVENTS)]).encode()


SAME_TRACE = {
    "gzip": gzip.compress(DATA),
    "bare list": json.dumps(EVENTS).encode(),
    "byte order mark": TEXT.encode("utf-8-sig"),
    "crlf": DATA.replace(b"\n", b"\r\n"),
    "leading blanks": b"\n" * 20_000 + DATA,
    "string ids": respelled(str),
    "float ids": respelled(float),
    "bad utf-8 and controls in a name": DATA.replace(b'"x"', b'"\xff\x01\n"'),
    "nan and inf": DATA.replace(b'"dtype"', b'"a": NaN, "b":-Infinity, "c": inf, "d": "\\": nan", "dtype"'),
    "nan at every offset": DATA.replace(b'"dtype"', b'"a": -Infinity,' * 20_000 + b'"dtype"'),
    "long metadata": json.dumps({"notes": "x" * 1_000_000, "ranks": [[0]] * 50_000, "traceEvents": EVENTS}).encode(),
    "64-bit id first": DATA.replace(b'"schemaVersion": 1', b'"id": 18446744073709551615'),
    "64-bit id midway": DATA.replace(b'"dtype"', b'"Comms Id": 18446744073709551615, "dtype"'),
    "64-bit id last, gzipped with a mark": gzip.compress(TEXT.replace('"x"', "9" * 20).encode("utf-8-sig")),
}


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
@pytest.mark.parametrize("form", SAME_TRACE)
def test_every_form_reads_alike(tmp_path, form, name):
    expected = check(tmp_path, EVENTS)
    assert [violation.rule_name for violation in expected.violations] == [CAUSALITY]
    (tmp_path / name).write_bytes(SAME_TRACE[form])
    assert check_trace(tmp_path / name) == expected


def test_str_and_path(tmp_path):
    path = write(tmp_path, sound_events())
    assert validate_trace(path) == validate_trace(str(path)) == (True, [])


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[SAME_TRACE["64-bit id midway"]], daemon=True)
    writer.start()
    assert check_trace(pipe) == check(tmp_path, EVENTS)


def test_events_with_little_in_them(tmp_path):
    sparse = [event(cat, None, 1, None, None) for cat in ("kernel", "cuda_runtime", "cuda_sync", "cpu_op", None)]
    report = check(tmp_path, [*sound_events(), *sparse, {"ph": "M"}, {}, None])
    assert report.passed
    assert report.rules[CAUSALITY].skipped == {"no launch in the trace": 1}


@pytest.mark.parametrize("document", [[], {"traceEvents": []}, {"notes": "x" * 8170, "traceEvents": []}])
def test_a_trace_without_events_passes_on_nothing(tmp_path, document):
    report = check_trace(write(tmp_path, document))
    assert report.passed
    assert not any(result.checked for result in report.rules.values())


def with_event(**fields):
    return json.dumps([call(1, 0), {**kernel(1, 5), **fields}]).encode()


NOT_A_TRACE = {
    "empty": (b"", "empty"),
    "blank": (b" \n", "empty"),
    "empty gzip": (gzip.compress(b""), "empty"),
    "cut": (DATA[:900], "truncated"),
    "cut after the events": (DATA[:-3], "truncated"),
    "cut and zero-filled": (DATA[:900] + bytes(500), "truncated"),
    "cut gzip": (gzip.compress(DATA)[:-20], "truncated"),
    "bad checksum": (gzip.compress(DATA)[:-8] + bytes(8), "damaged gzip"),
    "bad gzip": (gzip.compress(DATA)[:10] + b"\xff" * 50, "damaged gzip"),
    "text": (b"loss 0.3\nloss 0.2\n", "not a Chrome trace"),
    "utf-16": (TEXT.encode("utf-16"), "UTF-8"),
    "scalar": (b"42", "not a Chrome trace"),
    "other object": (b'{"model_type": "llama"}', 'no "traceEvents" list'),
    "events not a list": (b'{"traceEvents": null}', 'no "traceEvents" list'),
    "other list": (b'[{"loss": 1}, 2]', '"ph"'),
    "two traces": (DATA + DATA, "trailing garbage"),
    "bad syntax": (DATA.replace(b'"gemm"', b"gemm"), 'after 1 event.*"name": gemm'),
    "lone surrogate": (DATA.replace(b"gemm", rb"\udc80"), "invalid JSON"),
    "bad time": (with_event(ts="soon"), "event 2 .'gemm'. is malformed.*'soon'"),
    "no time": (with_event(ts=None), '"ts" and "dur" must be numbers'),
    "nan time": (with_event(dur=float("nan")), '"ts" and "dur" must be numbers'),
    "bad id": (with_event(args={"correlation": 1.5}), '"correlation" is .1.5., not an integer'),
    "bad args": (with_event(args=[1]), '"args" is .1., not an object'),
}


@pytest.mark.parametrize("form", NOT_A_TRACE)
def test_bad_input_gets_one_line_with_the_file_and_the_cause(tmp_path, form):
    data, cause = NOT_A_TRACE[form]
    (path := tmp_path / "bad.json").write_bytes(data)
    with pytest.raises(TraceError) as caught:
        validate_trace(path)
    file, _, message = str(caught.value).partition(": ")
    assert file == str(path)
    assert re.search(cause, message)
    assert message.isprintable()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


DEEP = b"[" * 100_000 + b"]" * 100_000
PAST_A_LIMIT = {
    "deep": (lambda: DEEP, "nests more than 1000"),
    "deep in one chunk": (lambda: b'{"a": "%s", "b": %s}' % (b"x" * 3_000_000, DEEP), "nests more than 1000"),
    "deep after events": (lambda: DATA.replace(b'"x"', b'{"a":' * 100_000), "nests more than 1000"),
    "long number": (lambda: DATA.replace(b'"x"', b"1" * 5000), "more than 1000 digits"),
    "unescaped quote": (lambda: DATA.replace(b"gemm", b'ge"mm') + b" " * 100_000_000, "invalid JSON"),
}


@pytest.mark.parametrize("form", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_under_caps(tmp_path, form):
    make, cause = PAST_A_LIMIT[form]
    (path := tmp_path / "bad.json.gz").write_bytes(gzip.compress(make(), 1))

    def refuse():
        with pytest.raises(TraceError, match=cause):
            check_trace(path)

    within_caps(refuse, mebibytes=64, cpu_seconds=3)


def test_the_number_of_events_is_right_after_a_second_pass(tmp_path):
    events = [call(number, number) for number in range(500)]
    assert check(tmp_path, [*events, kernel(3, 9, bandwidth=float("inf")), *events]).event_count == 1001


def test_no_prefix_of_a_trace_passes(tmp_path):
    data = json.dumps({"traceEvents": EVENTS[:2]}).encode()
    for length in range(1, len(data)):
        (path := tmp_path / "cut.json").write_bytes(data[:length])
        with pytest.raises(TraceError, match="truncated"):
            validate_trace(path)


def test_events_that_no_rule_reads_are_not_held(tmp_path):
    path = write(tmp_path, [event("python_function", f"frame {n}" * 20, n, 1, {"id": n}) for n in range(10_000)])
    tracemalloc.start()
    try:
        assert check_trace(path).event_count == 10_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()
