"""Each limit that docs/compilers.md states is met quickly and clearly, under caps on memory and time."""

import types
import warnings

import pytest
import torch
from capped import within_caps

import torch_fake
from torch_fake import compiler
from torch_fake.testing import CompileCounter

X = torch.zeros(())


def only_warning(calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        calls()
    (warning,) = caught
    assert warning.filename == __file__
    return str(warning.message)


def test_the_recompile_limit_warns_once():
    def check():
        compiled = torch_fake.compile(lambda x, step: x + step, backend=(counter := CompileCounter()), dynamic=False)
        results = []
        message = only_warning(lambda: results.extend([compiled(X, step).item() for step in range(2000)]))
        assert results == list(range(2000)) and counter.frame_count == 8
        assert "recompile_limit=8" in message and "step == 7" in message

    within_caps(check)


def test_a_frame_that_never_gives_a_graph_is_left_alone_in_the_end():
    def check():
        compiled = torch_fake.compile(lambda x, other: x.item(), backend="eager")
        message = only_warning(lambda: [compiled(X, type("Kind", (), {})()) for _ in range(200)])
        assert "no graph for 16 kinds of calls" in message and len(compiler.metrics()) == 16

    within_caps(check)


def test_a_frame_that_reads_too_many_values_is_traced_once():
    def check():
        rows = {index: types.SimpleNamespace() for index in range(250_000)}
        compiled = torch_fake.compile(lambda x: x + len(list(rows.values())), backend="eager")
        assert compiled(X) == compiled(X + 0) == len(rows)
        attempt, segment = compiler.metrics()
        assert "reads more than 200,000 Python values" in attempt.failure and segment.outcome == "compiled"

    within_caps(check)


def test_a_table_of_plain_values_counts_as_one():
    def check():
        vocabulary = {str(index): index for index in range(250_000)}
        compiled = torch_fake.compile(lambda x: x + max(vocabulary.values()), backend="eager", fullgraph=True)
        assert compiled(X) == len(vocabulary) - 1

    within_caps(check)


def branches(x):
    return x if x.sum() > 0 else -x


def uses_cond(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda x: torch_fake.trace(branches, x), torch_fake.DataDependentOutputException, "x.sum"),
        (
            lambda x: torch_fake.trace(uses_cond, x, functionalize=True),
            torch_fake.UnsupportedOperatorException,
            "cond cannot be traced with",
        ),
        (lambda x: torch_fake.trace(torch.sin, x)(x[1:]), ValueError, "dynamic="),
        (
            lambda x: torch_fake.compile(branches, backend="eager", fullgraph=True)(x),
            compiler.UnsupportedFrameException,
            "x.sum",
        ),
    ],
)
def test_a_refusal_touches_no_data(attempt, error, message):
    def check():
        with pytest.raises(error, match=message):
            attempt(torch.zeros(()).expand(2**20, 2**20))

    within_caps(check)
