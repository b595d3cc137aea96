"""Unknown numbers inside other libraries: a result is unknown, or the run stops. None is answered as for NaN."""

import pytest

pytest.importorskip("numpy")

SETUP = (
    "import math, numpy as np, torch\n"
    "scores = torch.randn(6, 3, device='cuda'); t = scores.sum(); x, n = t.item(), (scores > 0).sum().item()\n"
    "a, labels = scores.cpu().numpy(), np.arange(6) % 3\n"
)


def check_printed(run, setup, cases, *options):
    ran = run(SETUP + setup + "\n" + "".join(f"print({case})\n" for case in cases), *options)
    assert dict(zip(cases, ran.out.splitlines(), strict=True)) == cases
    return ran


@pytest.mark.parametrize(
    "stripped",
    ["float(loss)", "math.exp(loss)", "sqrt(loss)", "np.mean([loss.item()] * 2)", "next(map(float, [loss]))"],
)
def test_a_library_that_strips_the_marker_stops_at_its_branch(run, install, stripped):
    source = f"""
    import math, numpy as np
    from math import (floor,
        sqrt)
    class Stopper:
        def note(self, loss):
            self.last = {stripped}
        def is_good(self):
            return "yes" if self.last < 1 else "no"
    """
    install("stopping", source)
    script = SETUP + "import stopping; stopper = stopping.Stopper(); stopper.note(t); print(stopper.is_good())"
    assert "--assume stopping.py:8=false" in run(script, "--strict", status=1).err
    assert run(script, "--assume", "stopping.py:8=true").out == "yes\n"


def test_rewritten_functions_can_be_sent_to_other_processes(run):
    """As cloudpickle and dill send them, for joblib and `datasets`."""
    source = """
    import pickle, types
    def double(x): return float(x) * 2
    code = double.__code__.replace(co_consts=pickle.loads(pickle.dumps(double.__code__.co_consts)))
    print(types.FunctionType(code, {"__builtins__": {"float": float}})(2))
    """
    assert run(source).out == "4.0\n"


def test_an_array_that_is_unknown_in_part(run):
    unknown = ["losses.argmin()", "np.argmax(losses)", "(losses < 1).sum()", "losses.max()", "losses.mean()"]
    cases = dict.fromkeys([*unknown, "torch.from_numpy(losses).argmin().item()"], "?")
    cases |= {"losses[0]": "0.0", "np.isnan(gaps).tolist()": "[False, True]"}
    check_printed(run, "losses, gaps = np.zeros(999), np.full(2, np.nan); losses[500] = gaps[0] = x", cases)


def test_functions_of_one_number(run):
    cases = [
        "np.where(x > 0, 1, 2)", "np.nan_to_num(x)", "np.digitize(x, [1, 2])", "math.isclose(x, 1)", "math.hypot(t, 1)",
        "math.copysign(1, x)", "~(a > 0).any()", "n << 1", "a.mean().astype(int)", "np.linalg.inv(a[:3])[0, 0]",
    ]  # fmt: skip
    check_printed(run, "", dict.fromkeys(cases, "?") | {"x * math.nan": "nan", "math.hypot(3, 4)": "5.0"})


def test_counting_in_place_invents_nothing(run):
    source = SETUP + "counts = np.zeros(3, {}); np.add.at(counts, a.argmax(1), 1); print(counts.tolist())"
    assert run(source.format("float")).out == "[?, ?, ?]\n"
    assert "--assume train.py:4=VALUE" in run(source.format("int"), status=1).err
    assert run(source.format("int"), "--assume", "train.py:4=2").out == "[0, 0, 6]\n"


def test_a_simulator_that_refuses_an_unknown_action_gets_a_hint(run, install):
    install("simulator", "def step(action):\n    assert type(action) is int, 'invalid action'")
    source = "import simulator, torch\naction = torch.randn(4).argmax().item()\nsimulator.step(action)"
    assert "--assume train.py:2=0" in run(source, status=1).err
    run(source, "--assume", "train.py:2=0")
    assert "Hint" not in run(source.replace("step(action)", "step('left')"), status=1).err


def test_scikit_learn(run):
    pytest.importorskip("sklearn")
    cases = {
        "metrics.accuracy_score(labels, guesses), metrics.f1_score(labels, list(guesses), average='macro')": "? ?",
        "metrics.confusion_matrix(labels, guesses).shape, metrics.confusion_matrix(labels, guesses)[0, 0]": "(3, 3) ?",
        "metrics.precision_recall_fscore_support(y_pred=guesses, y_true=labels)[0]": "[? ? ?]",
        "metrics.classification_report(labels, guesses, output_dict=True)['macro avg']['recall']": "?",
        "metrics.accuracy_score(labels, labels)": "1.0",
    }
    assert (
        "among the true labels" in check_printed(run, "from sklearn import metrics; guesses = a.argmax(1)", cases).err
    )


def test_scipy(run):
    pytest.importorskip("scipy")
    cases = {
        "stats.pearsonr(a[:, 0], labels)[0], stats.spearmanr(a[:, 0], labels).pvalue": "? ?",
        "special.softmax(a, 1)[0], linalg.sqrtm(a[:3]).shape": "[? ? ?] (3, 3)",
        "optimize.linear_sum_assignment(scores.cpu())[1]": "[? ? ?]",
        "stats.spearmanr([1, 2, 3], [1, 2, 4])[0]": "1.0",
    }
    check_printed(run, "from scipy import linalg, optimize, special, stats", cases)


TABLE = "import pandas as pd; table = pd.DataFrame([dict(epoch=i, group='a', loss=x + i) for i in range(3)])"


def test_pandas_does_not_take_unknown_for_missing(run):
    pytest.importorskip("pandas")
    summaries = ["table.loss.max()", "table.groupby('group').loss.sum().iloc[0]", "table.mean(numeric_only=True).loss"]
    summaries += ["table.loss.rolling(2).mean().iloc[-1]", "table.loss.fillna(0).iloc[0]"]
    cases = {f"{each} < 1": "?" for each in summaries}
    cases |= {"len(table.dropna()), table.epoch.max(), len(table.sort_values('epoch').query('epoch > 0'))": "3 2 2"}
    check_printed(run, TABLE, cases)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [("table.loss.idxmin()", "0"), ("len(table[table.loss < 1])", "3"), ("len(table.sort_values('loss'))", "3")],
)
def test_pandas_stops_where_it_needs_values(run, expression, expected):
    pytest.importorskip("pandas")
    source = f"{SETUP}{TABLE}\nprint({expression})"
    assert "--assume train.py:5=VALUE" in run(source, status=1).err
    assert run(source, "--assume", "train.py:5=0.5").out == f"{expected}\n"


def test_matplotlib_draws_nothing_for_unknown_data(run):
    pytest.importorskip("matplotlib")
    source = """
from matplotlib.figure import Figure
axes = Figure().subplots()
axes.plot(a[0]), axes.plot([x, x]), axes.hist(a[:, 0]), axes.scatter(a[:, 0], a[:, 1]), axes.imshow(scores.cpu())
axes.figure.savefig("losses.png")
"""
    assert "losses.png" in run(SETUP + source).err
