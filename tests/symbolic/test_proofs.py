"""A guard is dropped only where the formulas are proved to hold without it."""

import itertools

import pytest
import torch

from torch_fake import Spec, eval_shape
from torch_fake.symbolic.inference import probing, proofs

PROGRAMS = {
    "add": lambda x, y: (x + y).squeeze(-1),
    "stack": lambda x, y: torch.stack([x, y]).squeeze(),
    "product": lambda x, y: (x @ y.t()).squeeze(0),
    "crossed": lambda x, y: (x.t() @ y).squeeze(),
    "slice": lambda x, y: torch.cat([x, y], 1)[1:, 2:].flatten(),
    "chunk": lambda x, y: (x * y).chunk(2, 1)[-1],
}


def assert_right_or_refused(program):
    spec = eval_shape(program, Spec("b=5", "n=8"), Spec("b=5", "m=8"))
    for b, n, m in itertools.product((1, 2, 3, 5), (1, 2, 3, 8), (1, 2, 3, 8)):
        try:
            shape = spec.at(b=b, n=n, m=m).shape
        except ValueError:
            assert (b, n, m) != (5, 8, 8)
        else:
            assert shape == program(torch.ones(b, n), torch.ones(b, m)).shape, (b, n, m)


@pytest.mark.parametrize("name", PROGRAMS)
def test_formulas_hold_wherever_the_guards_do(name):
    assert_right_or_refused(PROGRAMS[name])


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_sample_of_tiny_sizes_is_relied_on(name, monkeypatch):
    monkeypatch.setattr(probing.Prober, "_tiny_sizes", lambda *_: [])
    assert_right_or_refused(PROGRAMS[name])


def test_a_guard_stays_when_the_proof_runs_out_of_cases(monkeypatch):
    def guards():
        return eval_shape(torch.softmax, Spec("b", "n"), 1).guards + eval_shape(torch.add, Spec("b", "n"), 1).guards

    assert not guards()
    monkeypatch.setattr(proofs, "_MAX_CASES", 0)
    assert {guard.kind for guard in guards()} == {"size"}


@pytest.mark.parametrize("shape", [("time=6", "batch=1"), ("time=6", "batch=1", "channels=1")])
def test_a_rule_that_loops_on_a_usual_answer_ends(shape):
    spec = eval_shape(lambda x: x.reshape(x.shape[1], -1), Spec(*shape))
    assert spec.at(time=6, batch=1, channels=1).shape == (1, 6)
