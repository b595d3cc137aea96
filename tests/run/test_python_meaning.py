"""A script that reads no unknown data does exactly what plain Python does."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import collections, inspect, itertools, json, logging, marshal, math, pickle, statistics, sys, traceback, types
import warnings, numpy as np

def noisy(*values):
    for value in values:
        print("gave", value)
        yield value

class Loud(int):
    def __gt__(self, other): print("compared", int(self), int(other)); return int(self) > int(other)

print(max(itertools.groupby("abbbcc"), key=lambda group: len(list(group[1])))[0])
print(max(noisy(Loud(1), Loud(3), Loud(2))), min([], default=7), max(iter([1, 1.0, True])), max([math.nan, 1]))
print(sorted(noisy(2, 1), reverse=True), min(*noisy(4, 5)), list(map(int, "12")), int(*["11", 2]))
print(next(noisy(1)) < next(noisy(0)) < next(noisy(9)), (seen := 3) > 2, seen, "%s %%" % ((1, 2),), 7 % 4)

class Base:
    def size(self): return 1.5
class Derived(Base):
    __hidden = float(len("ab"))
    def size(self, scale: float(1) = 2):
        result = float(super().size()) * math.sqrt(self.__hidden) > 0
        return result, sorted(locals()), eval("scale"), inspect.currentframe().f_back.f_code.co_name
print(Derived().size(), sorted(name for name in globals() if not name.startswith("__")))

def own_max():
    max = lambda *args: "mine"
    return max(seen, 2), max([seen])
print(own_max(), collections.namedtuple("Pair", "a b").__module__, statistics.mean(iter([1, 2])), json.loads("[NaN]"))

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    warnings.warn(str(float(seen)))
    np.log(np.zeros(seen))
print([(each.filename == __file__, each.lineno) for each in caught])
logging.basicConfig(stream=sys.stdout, format="%(funcName)s:%(lineno)d %(message)s", force=True)
logging.warning("%d", int(seen))

for fails in (lambda: int(str(seen) + "x"), lambda: max(seen, "a"), lambda: min(iter([])), lambda: "%d" % ("a",),
              lambda: sorted([seen, "a"]), lambda: math.log(-seen), lambda: max(1 / at for at in (1, 0))):
    try:
        fails()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        print(repr(error), [(each.name, each.lineno) for each in frames] if sys.version_info >= (3, 11) else "")

def halve(number): return float(number) / 2 if number > 0 else 0
print(types.FunctionType(marshal.loads(marshal.dumps(halve.__code__)), {})(3), pickle.loads(pickle.dumps(halve))(5))
print(pickle.loads(pickle.dumps(math.isnan))(math.nan), math.isinf(10), f"{float(seen)=}")
"""


def test_a_program_prints_what_it_prints_under_python(run, monkeypatch):
    pytest.importorskip("numpy")
    monkeypatch.setattr("logging.root.handlers", [])
    ours = run(PROGRAM).out
    assert ours == subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, check=True).stdout


def test_breakpoint_stops_in_the_script(run, monkeypatch):
    monkeypatch.setattr(
        sys, "breakpointhook", lambda: print(sys._getframe(1).f_code.co_name, sys._getframe().f_back.f_lineno)
    )
    assert run("def train():\n    breakpoint()\ntrain()").out == "train 2\n"


def test_a_library_that_reads_bytecode_gets_it_as_written(run):
    pytest.importorskip("numba")
    Path("roots.py").write_text("import math\ndef root(x): return math.sqrt(x) if x > 0 else float(max(x, 0))")
    assert run("import numba, roots; print(numba.njit(roots.root)(4.0))").out == "2.0\n"
