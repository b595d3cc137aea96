"""Backends, and what users can see of compilation."""

import logging
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_fake
from torch_fake import compiler
from torch_fake.testing import CompileCounter


def doubled(x):
    return x.sin() * 2


def broken_backend(graph, example_inputs):
    raise NotImplementedError(f"no kernel for {tuple(example_inputs[0].shape)}")


def test_metrics_logs_and_reset(caplog):
    compiled = torch_fake.compile(doubled, backend=(counter := CompileCounter()))
    with caplog.at_level(logging.INFO, "torch_fake.compiler"):
        compiled(torch.ones(2)), compiled(torch.ones(3))
    first, second = compiler.metrics()
    assert (first.id, second.id, first.name, first.outcome, first.op_count) == ("0/0", "0/1", "doubled", "compiled", 2)
    assert min(first.trace_seconds, first.backend_seconds, first.guard_seconds, first.guard_count) > 0
    assert first.recompile_reason is None and second.recompile_reason == "guard failed: x.shape == (2,)"
    assert "x.shape == (2,)" in caplog.text
    compiler.reset()
    compiled(torch.ones(3))
    assert counter.frame_count == 3 and len(compiler.metrics()) == 1


def test_explain():
    layer = nn.Linear(2, 2)
    explanation = compiler.explain(lambda x: layer(x) * x.sum().item(), torch.ones(1, 2))
    assert (explanation.graph_count, explanation.op_count) == (3, 4) and "input.shape == (1, 2)" in explanation.guards
    assert "depends on the values" in explanation.break_reasons[0] and ".item()" in str(explanation)


def test_a_hook_sees_and_replaces_the_generated_code():
    seen = []

    def negate(code, source):
        seen.append(code)
        return source.replace("return ", "return -")

    x = torch.ones(2)
    with compiler.register_code_hook(negate):
        assert_close(torch_fake.compile(doubled, backend="eager")(x), -doubled(x))
    assert_close(torch_fake.compile(doubled, backend="eager")(x), doubled(x))
    assert seen == [doubled.__code__]


def test_a_backend_failure_is_wrapped_recorded_and_replayed(tmp_path):
    with pytest.raises(compiler.BackendCompilerFailed, match="broken_backend failed on doubled") as caught:
        torch_fake.compile(doubled, backend=broken_backend)(torch.ones(2, 5))
    assert isinstance(caught.value.__cause__, NotImplementedError) and compiler.metrics()[0].outcome == "failed"
    caught.value.record.save(tmp_path / "failure")
    record = compiler.FailureRecord.load(tmp_path / "failure")
    with pytest.raises(compiler.BackendCompilerFailed, match=r"no kernel for \(2, 5\)"):
        record.replay()
    assert record.replay(backend="eager").op_count == 2
    (tmp_path / "other").write_bytes(pickle.dumps([1]))
    with pytest.raises(ValueError, match="not a failure record"):
        compiler.FailureRecord.load(tmp_path / "other")


def test_bad_options_are_refused_at_once():
    with pytest.raises(ValueError, match="'eager', 'inductor'"):
        torch_fake.compile(doubled, backend="fast")
    with pytest.raises(compiler.BackendCompilerFailed, match="returned None"):
        torch_fake.compile(doubled, backend=lambda graph, inputs: None)(torch.ones(1))


def test_a_backend_may_try_the_graph_on_its_examples():
    def trying(graph, example_inputs):
        graph(*example_inputs)
        return graph.forward

    x = torch.zeros(2)
    torch_fake.compile(lambda x: x.add_(1), backend=trying)(x)
    assert x.tolist() == [1, 1]


def test_a_backend_that_fixes_a_size_gets_a_guard_for_it():
    def specialising(graph, example_inputs):
        size = int(next(iter(graph.graph.nodes)).meta["val"].shape[0])
        return lambda x: (x[:size] + 1,)

    def retracing(graph, example_inputs):
        from functorch.compile import aot_module_simplified, nop

        for node in graph.graph.nodes:
            node.meta = {}
        return aot_module_simplified(graph, example_inputs, nop)

    for backend in (specialising, retracing):
        compiled = torch_fake.compile(lambda x: x + torch.ones(x.shape), backend=backend, dynamic=True)
        assert [compiled(torch.ones(size)).sum() for size in (2, 3)] == [4, 6]
