import math
import operator
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_fake
from torch_fake.engine.unknown_numbers import UnknownNumber

np = pytest.importorskip("numpy")

SETUP = (
    "import json, logging, math, statistics, numpy as np, torch\n"
    "scores = torch.randn(4, 3, device='cuda'); t = scores.sum(); x, n = t.item(), (scores > 0).sum().item()\n"
    "a, labels = scores.cpu().numpy(), np.arange(4)\n"
)


def printed(run, cases):
    lines = run(SETUP + "".join(f"print({expression})\n" for expression in cases)).out.splitlines()
    return dict(zip(cases, lines, strict=True))


def test_unknown_numbers_print_as_question_marks(run):
    expressions = """
    x; n; t.tolist(); x + 1; 2 / x; sum([x, x]); -x; abs(x) ** 0.5; round(x, 3); round(x); n // 2; x < 1; n == 3
    float(t); float(x); int(t); int(n); math.exp(x); math.floor(x); math.log(t); min(x, 1.0); max(v for v in [n, 2])
    f"{x:.3f}"; f"{t:.3f}"; f"{t}"; f"{n:d}"; f"{x:.1%}"; "%.3f" % x; "%d" % n; "%(a)f" % {"a": t}; "%f" % float(t)
    np.mean([x, x]); np.exp(x); np.float32(x); np.array([x, x]).std(); statistics.mean([x, 1.0]); a.mean(); a[0, 0]
    (a.argmax(1) == labels).mean(); np.argmax(np.asarray(a)); np.concatenate([a, a]).astype(int).max(); a.tolist()[1][2]
    torch.tensor([x, 1.0]).sum().item(); (torch.ones(2) * float(t) > 0).sum().item(); torch.from_numpy(a).sum().item()
    torch.zeros((), dtype=torch.long).add_(n).item(); torch.full((2,), x).argmax().item(); t.cpu().numpy()
    [(z := torch.zeros(2)).__setitem__(0, v) or z.mean().item() for v in (x, n)].pop(); (torch.ones(2) / x).sum().item()
    torch.tensor([n, 1], dtype=torch.long).sum().item(); torch.as_tensor(n).item(); np.argmin([x, 1.0])
    """
    cases = [each.strip() for each in re.split("[;\n]", expressions) if each.strip()]
    assert printed(run, cases) == dict.fromkeys(cases, "?")


def test_what_is_known_stays_known(run):
    cases = {
        "scores[:1].tolist()": "[[?, ?, ?]]",
        "a[0], a.shape, a.dtype, a.argmax(0).shape": "[? ? ?] (4, 3) float32 (3,)",
        "f'[{x:7.2f}|{n:<3d}]', '[%5.1f|%-3d|%d%%]' % (x, n, 5)": "[      ?|?  ] [    ?|?  |5%]",
        "json.dumps({'a': x}), json.dumps(x, indent=2), json.dumps([n], indent=0).split()[1]": '{"a": NaN} NaN NaN',
        "int(torch.tensor(2.5)), int('12'), min(3, 2), max([1, 2], key=abs), '%d' % 3, 7 % 4": "2 12 2 2 3 3",
        "torch.tensor([n]).dtype, torch.tensor([n, x]).dtype": "torch.int64 torch.float32",
    }
    assert printed(run, cases) == cases


def test_training_is_healthy(run):
    checks = """
    math.isfinite(x); math.isfinite(t); math.isfinite(float(t)); not math.isnan(x); not math.isinf(x); x == x
    np.isfinite(x); not np.isnan(a).any(); np.isfinite(np.mean([x])); x < math.inf; -math.inf < float(t)
    torch.isfinite(t); not t.isnan(); not torch.isinf(scores).any(); scores.isfinite().all(); not t != t; t < math.inf
    t < torch.tensor(math.inf); torch.isfinite(torch.randn(1 << 30, device="cuda")).all()
    torch.distributions.Normal(scores, scores.exp())
    math.isnan(math.nan); not math.isfinite(x + math.inf); torch.tensor(math.nan).isnan(); np.isnan(np.mean([np.nan]))
    """
    cases = [f"bool({each.strip()})" for each in re.split("[;\n]", checks) if each.strip()]
    assert printed(run, cases) == dict.fromkeys(cases, "True")
    assert re.search(r"Assumed +unknown numbers are finite: train.py:4", run(SETUP + "assert t.isfinite()").err)


@pytest.mark.parametrize(
    ("statement", "asked", "value", "expected"),
    [
        ("print('yes' if t < 1 else 'no')", "false", "false", "no"),
        ("print('yes' if x < 1 else 'no')", "false", "true", "yes"),
        ("print('yes' if t else 'no')", "false", "true", "yes"),
        ("print('yes' if float(t) < 1 else 'no')", "false", "True", "yes"),
        ("print('yes' if np.mean([x, x]) < 1 else 'no')", "false", "true", "yes"),
        ("print('yes' if (a > 0).any() else 'no')", "false", "false", "no"),
        ("print('yes' if t.item() < 1 else 'no')", "false", "0.5", "yes"),
        ("print(torch.zeros(n).shape)", "VALUE", "3", "torch.Size([3])"),
        ("print(list(range(int(t))))", "VALUE", "2", "[0, 1]"),
        ("print({1: 'a', 2: 'b'}[n])", "VALUE", "2", "b"),
        ("print(['ab'[i] for i in scores.argmax(0).tolist()])", "VALUE", "[1,0,1]", "['b', 'a', 'b']"),
        ("print(scores[scores > 0].shape)", "SIZE", "5", "torch.Size([5])"),
        ("print(a[a > 0].shape)", "SIZE", "3", "(3,)"),
        ("print(np.unique(a).shape)", "SIZE", "3", "(3,)"),
    ],
)
def test_other_needs_stop_the_run_and_the_flag_settles_them(run, statement, asked, value, expected):
    stopped = run(SETUP + statement, "--strict", status=1)
    assert f"--assume train.py:4={asked}" in stopped.err
    assert stopped.out == ""
    ran = run(SETUP + statement, "--assume", f"train.py:4={value}", "--assume", "train.py:99=1")
    assert ran.out == expected + "\n"
    assert re.search(rf"Assumed +train.py:4={re.escape(value.lower())} \(used", ran.err)
    assert re.search("Not used +--assume train.py:99=1", ran.err)


def test_best_loss_needs_an_answer_only_from_the_second_epoch(run):
    Path("tracking.py").write_text("def improved(loss, best):\n    return bool(float(loss) < best)\n")
    source = """
    import torch, tracking
    best = float("inf")
    for epoch in range(3):
        loss = torch.randn(8).mean()
        if tracking.improved(loss, best):
            best = loss.item()
            print("saved", epoch)
    """
    stopped = run(source, "--strict", status=1)
    assert stopped.out == "saved 0\n"
    assert "--assume tracking.py:2=false" in stopped.err
    assert run(source, "--assume", "tracking.py:2=false").out == "saved 0\n"
    assert run(source, "--assume", "train.py:5=true").out == "saved 0\nsaved 1\nsaved 2\n"


def test_plateau_scheduler_does_not_branch_on_nan(run):
    source = """
    import torch
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(torch.optim.SGD([torch.ones(1, requires_grad=True)]))
    for epoch in range(2):
        schedule.step(torch.randn(8).mean())
    """
    assert "--assume train.py:4=false" in run(source, "--strict", status=1).err


def test_loggers(run):
    pytest.importorskip("tqdm")
    source = """
import csv, sys, tqdm, yaml
logger = logging.Logger("mine")
logger.addHandler(logging.StreamHandler(sys.stdout))
logger.info("step %d: loss %.3f, %d right, %s", 1, float(t), n, x)
csv.writer(sys.stdout, lineterminator="\\n").writerow([1, x])
print(yaml.safe_dump({"loss": x}), end="")
bar = tqdm.tqdm(total=1)
bar.set_postfix(loss=x)
print(bar.postfix)
bar.close()
    """
    assert run(SETUP + source).out == "step 1: loss ?, ? right, ?\n1,?\nloss: .nan\nloss=?\n"


ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod, operator.or_]
numbers = st.booleans() | st.integers(-5, 5) | st.floats(-5, 5, width=16)


@given(st.sampled_from(ARITHMETIC), numbers.filter(bool), numbers, st.booleans())
def test_arithmetic_has_the_type_and_errors_of_the_real_thing(function, real, other, swap):
    def outcome(first):
        try:
            result = function(other, first) if swap else function(first, other)
        except (TypeError, ZeroDivisionError) as error:
            return type(error)
        return result.kind if first is not real else type(result)

    assert outcome(UnknownNumber(type(real))) == outcome(real)


def test_where_python_strips_the_marker_it_leaves_nan():
    count = UnknownNumber(int)
    assert math.isnan(float(count))
    assert str(np.array([count])) == "[nan]"


def test_library_has_assumptions_and_no_unknown_numbers(mode):
    def positives(x):
        return x[x > 0] if x.sum() > x.mean().item() else None

    x, line = torch.randn(9), f"{Path(__file__).name}:{positives.__code__.co_firstlineno + 1}"
    with pytest.raises(torch_fake.DataDependentOutputException, match=rf"mode.assume\(.*{line}"):
        positives(x)
    mode.assume(line, 4)
    mode.assume(line, True)
    assert positives(x).shape == (4,)
    mode.assume(f"{line}=false")
    assert positives(x) is None
    mode.assume(line, True)
    mode.assume(line, 10)
    with pytest.raises(ValueError, match="from 0 to 9"):
        positives(x)
    with pytest.raises(torch_fake.DataDependentOutputException):
        bool(x.isnan().any())


def test_a_library_that_fails_on_nan_gets_a_hint(run):
    source = SETUP + "print(labels[a.argmax(1)])"
    assert "--assume train.py:3=0" in run(source, "--strict", status=1).err
    assert run(source, "--assume", "train.py:3=0").out == "[0 0 0 0]\n"


def test_torchmetrics(run):
    pytest.importorskip("torchmetrics")
    source = """
from torchmetrics.classification import MulticlassConfusionMatrix, MulticlassF1Score
targets = torch.tensor([0, 1, 2, 0], device="cuda")
print(MulticlassF1Score(3).cuda()(scores, targets).item(), MulticlassConfusionMatrix(3).cuda()(scores, targets).shape)
    """
    assert run(SETUP + source).out == "? torch.Size([3, 3])\n"
