"""However it is spelled, a branch on an unknown stops the run or is named in the notes, and the flag settles it."""

import json
import re
from pathlib import Path

import pytest
import torch

from torch_fake import DataDependentOutputException

np = pytest.importorskip("numpy")

SETUP = (
    "import array, ctypes, json, math, operator, pickle, struct, numpy as np, torch\n"
    "t = torch.randn(4, device='cuda').sum(); x, n = t.item(), t.long().item(); a = t.expand(3).cpu().numpy()\n"
)
# Each leaves the unknown in `v`, on one line.
FOLLOWED = [
    "import numpy as onp; v = onp.argmax([0.0, x])",
    "from numpy import mean as average; v = average([x, x])",
    "from math import fabs as size; v = size(t)",
    "v = np.mean([t.cpu(), t.cpu()])",
    "v = np.asarray(a.astype(int))[0]",
    "v = np.stack([a, a]).max()",
    "v = np.mean([a, a])",
    "v = np.full(3, x)[1]",
    "v = max(map(float, [t, t]))",
    "v = pickle.loads(pickle.dumps([n, a]))[1][0]",
    "v = json.loads(json.dumps({'a': [n]}, indent=1))['a'][0]",
    "v = torch.as_tensor(a, device='cuda')[0]",
    "v = (torch.zeros(3) + a)[0]",
    "v = torch.FloatTensor(a)[0] + torch.LongTensor([n])[0]",
    "v = np.exp(t.cpu())",
    "v = np.array([x], dtype=object)[0]",
]
NOT_FOLLOWED = [
    "v = struct.unpack('d', struct.pack('d', x))[0]",
    "v = array.array('d', [x])[0]",
    "v = ctypes.c_double(x).value",
    "v = complex(x).real",
    "v = float('%.2f'.__mod__(x))",
    "convert = float; v = convert(t)",
    "v = getattr(np, 'argmax')([0.0, x])",
    "v = np.zeros(3); v[0] = x; v = v[0]",
    "v = np.zeros(3, int); v[:] = a.astype(int); v = v[0]",
    "v = np.zeros(3, bool); v[:] = a > 0; v = v[0]",
    "b = v = np.zeros(3); b += a; v = v[0]",
    "v = np.zeros(3); np.copyto(v, a); v = v[0]",
    "v = np.frombuffer(a.tobytes(), 'f4')[0]",
    "v = np.zeros(3, 'f4'); torch.from_numpy(v).copy_(t); v = v[0]",
    "v = np.zeros(3, int); torch.as_tensor(v)[:2] = t; v = v[0]",
    "z = torch.zeros(3); v = z.numpy(); z += t.cpu(); v = v[0]",
    "v = bytearray(4); torch.frombuffer(v, dtype=torch.uint8)[:2] = t; v = v[0]",
    "v = x in {2.0}",
    "v = np.zeros(3); torch.from_dlpack(v)[:] = t; v = v[0]",
    "z = torch.zeros(1 << 25); v = z[:3].numpy(); z += t.cpu(); v = v[0]",
    "np.save('a.npy', a); v = np.load('a.npy')[0]",
]


def notes(run, source, *options):
    ran = run(source, "--json", "report.json", *options)
    return ran, [note for note in json.loads(Path("report.json").read_text())["notes"] if "--assume" in str(note)]


@pytest.mark.parametrize("statement", FOLLOWED)
def test_what_is_followed_stops_at_the_branch_with_no_note(run, statement):
    source = f"{SETUP}{statement}\nprint('yes' if v > 0 else 'no')"
    assert "--assume train.py:4=false" in run(source, "--strict", status=1).err
    ran, listed = notes(run, source, "--assume", "train.py:4=true")
    assert (ran.out, listed) == ("yes\n", [])


@pytest.mark.parametrize("statement", NOT_FOLLOWED)
def test_what_is_not_followed_is_named_and_its_flag_settles_it(run, statement):
    source = f"{SETUP}{statement}\nprint(bool(operator.gt(v, 0)))"
    assert "--assume train.py:3=VALUE" in run(source.replace("bool(operator.gt(v, 0))", "")).err
    ran, listed = notes(run, source, "--assume", "train.py:3=2")
    assert (ran.out, listed) == ("True\n", [])


@pytest.mark.parametrize(
    ("statement", "line"),
    [
        ("print(eval('float(t) > 0'))", "<string>:1"),
        ("exec(compile(open('other.py').read(), 'other.py', 'exec'))", "other.py:1"),
        ("import runpy; runpy.run_path('other.py', {'t': t})", "other.py:1"),
    ],
)
def test_code_that_the_program_compiles_itself(run, statement, line):
    Path("other.py").write_text("print(float(t) > 0)")
    assert re.search(f"--assume '?{line}=VALUE", run(SETUP + statement).err)
    assert run(SETUP + statement, "--assume", f"{line}=0.5").out == "True\n"


def test_a_call_that_fails_on_the_placeholder_is_named_though_the_script_goes_on(run):
    source = SETUP + "try: math.floor(t)\nexcept ValueError: pass"
    assert "--assume train.py:3=VALUE" in run(source).err


def test_decorators_and_comments_change_nothing(run, install):
    source = """
    # Not for numba.
    import numpy as onp
    def task(**_): return lambda function: function
    class Base:
        def limit(self): return 1
    if True:
        class Judge(Base):
            __offset = 0
            @task(description="jit, script")
            def is_low(self, loss):
                return bool(
                    onp.float32(loss) + self.__offset < super().limit()
                )
    """
    install("judging", source)
    assert (
        "--assume judging.py:11=false"
        in run(SETUP + "import judging; judging.Judge().is_low(x)", "--strict", status=1).err
    )


def test_a_stop_far_from_the_read_names_both_lines(run, install):
    install("simulator", "def step(action):\n    assert isinstance(action, int) and 0 <= action < 4")
    source = SETUP + "import simulator; simulator.step(n)"
    assert re.search("read at train.py:2\n.*--assume simulator.py:2=false", run(source, "--strict", status=1).err)
    run(source, "--assume", "train.py:2=0")


def test_logging_leaves_no_note(run):
    source = """
import csv, logging, sys
print(t, x, n, a, f"{x:.2f} {t:.2f}", "%.2f %d" % (x, n), float(t), round(x, 2), np.mean([x, x]), math.exp(x))
template = "%.2f of %d"
print(template % (x, n), np.array2string(a), a.tolist(), json.dumps({"loss": x, "right": n, "good": x < 1}))
logging.getLogger().warning("loss %.3f", x)
csv.writer(sys.stdout).writerow([x, n])
torch.save({"best": x}, "best.pt")
assert isinstance(torch.load("best.pt")["best"], float) and isinstance(n, int) and isinstance(a, np.ndarray)
"""
    assert notes(run, SETUP + source)[1] == []


def test_text_for_other_readers_is_named_and_the_flag_settles_it(run):
    source = SETUP + "print(json.dumps([x, n]))"
    assert re.search("read back by `json`.*train.py:3", run(source).err)
    assert run(source, "--assume", "train.py:3=2").out == "[2.0, 2]\n"


def test_the_library_can_log_the_time_between_events(mode):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record(), end.record()
    assert json.dumps({"ms": start.elapsed_time(end)}) == '{"ms": NaN}'


def test_a_copy_of_a_large_unknown_array_takes_no_memory(run):
    source = "big = torch.randn(1 << 20, 1 << 20).numpy()\nprint(np.array(big).shape, big.copy().astype('i1').nbytes)"
    assert run(SETUP + source).out == f"(1048576, 1048576) {1 << 40}\n"


def test_an_unknown_array_has_the_metadata_of_a_real_one(run):
    cases = """
    b.T; b.reshape(-1, 2); b.ravel(); b[::2, None]; b[[0, 0]]; b.astype('i2'); b.view('u1'); b @ b.T; -b; b > 0; b ** 2
    b.argsort(0); b.cumsum(); b.clip(0, 1); b.take([1]); b.repeat(2, 0); b.sum(0, keepdims=True); b.flatten(); b.copy()
    np.pad(b, 1); np.where(b > 0, b, 0); np.array(b, 'f8'); np.asarray(b > 0); np.array([b, b]); b.round(1); b.squeeze()
    np.ascontiguousarray(b); np.float16(b); np.zeros((3, 4)) + b; torch.from_numpy(b); torch.tensor([b, b]); b.flat[:2]
    """
    cases = [each.strip() for each in re.split("[;\n]", cases) if each.strip()]
    source = "".join(f"r = {case}; print(tuple(r.shape), r.dtype)\n" for case in cases)
    fake, real = (
        run(f"{SETUP}b = {made}\n{source}").out for made in ("torch.randn(3, 4).numpy()", "np.ones((3, 4), 'f4')")
    )
    assert fake == real


def test_tables_and_databases_take_unknown_numbers_and_are_named(run):
    pytest.importorskip("pyarrow")
    pytest.importorskip("pandas")
    source = """import pandas as pd, pyarrow as pa, sqlite3
print(pd.DataFrame({"a": a, "x": [x, x, 1.0]}).dtypes.tolist() == ["f4", "f8"])
print(pa.table({"a": a, "rows": [a.tolist()] * 3}).num_rows)
print(sqlite3.connect(":memory:").execute("select ?", (x,)).fetchone())
"""
    ran, listed = notes(run, SETUP + source)
    assert ran.out == "True\n3\n(None,)\n"
    assert [re.search(r"train.py:(\d)=VALUE", str(note))[1] for note in listed] == ["4", "5", "6"]


def test_native_code_that_refuses_an_unknown_array_gets_a_placeholder_and_is_named(run):
    pytest.importorskip("cv2")
    source = SETUP + "import cv2; print(cv2.resize(a, (2, 2)).tolist())"
    assert "--assume train.py:3=VALUE" in run(source).err
    assert run(source, "--assume", "train.py:3=1").out == "[[1.0, 1.0], [1.0, 1.0]]\n"


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_the_library_loses_no_unknown_write_to_shared_memory(mode, dtype):
    tensor = torch.zeros(4, dtype=dtype)
    array = tensor.numpy()
    with pytest.warns(UserWarning, match="memory that numpy shares"):
        (writer := torch.from_numpy(array[1:])).copy_(torch.randn(3))
    for alias in (tensor, writer, torch.as_tensor(array)):
        with pytest.raises(DataDependentOutputException):
            alias.tolist()
    assert np.isnan(array).tolist() == [False, *[dtype.is_floating_point] * 3]
    tensor.fill_(2)
    array[0] = 5
    assert (array.tolist(), tensor.tolist()) == ([5, 2, 2, 2], [5, 2, 2, 2])
