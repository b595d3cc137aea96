import io
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from torch_fake.runner import progress

WHO_AM_I = """
import pickle, sys
class Mine: pass
pickle.dumps(Mine())
print(sys.argv, __name__, __file__, __package__, sys.path[0], sys.modules["__main__"].Mine is Mine)
print(getattr(__spec__, "name", None), sorted(name for name in globals() if name.startswith("__")))
"""
LOOP = """
import torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
try:
    for step in range(5):
        print("step", step)
        try:
            model(torch.ones(4)).sum().backward()
            optimizer.step()
        except Exception:
            print("swallowed")
finally:
    print("cleaned up")
"""


def python(*arguments):
    return subprocess.run([sys.executable, "-B", *arguments], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    "target", [["package/tool.py"], ["-m", "package.tool"], ["-m", "package"], ["package"], ["packed.zip"]]
)
def test_program_sees_what_python_shows_it(command, target):
    Path("package").mkdir()
    for name in ("tool.py", "__main__.py"):
        Path("package", name).write_text(WHO_AM_I)
    with zipfile.ZipFile("packed.zip", "w") as packed:
        packed.writestr("__main__.py", WHO_AM_I)
    arguments = [*target, "--steps", "3", "-m", "x", "--", "--help"]
    expected = python(*arguments)
    assert expected.returncode == 0
    assert command("--gpu", "h100", *arguments)[:2] == (0, expected.stdout)


@pytest.mark.parametrize(
    "source",
    [
        "def f(x):\n    return 1 + int(x) / len([])\nprint(f(2) < 3)\n",
        "try:\n    {}['a']\nexcept KeyError as error:\n    raise ValueError('b') from error\n",
        "x = (\n",
        "try:\n    int('a')\nexcept ValueError:\n    open('no/such/file', 'w')\n",
        "import sys\nsys.exit('no data')\n",
        "import sys\nsys.exit(7)\n",
        "import sys\nsys.excepthook = lambda *error: print('mine', error[0], file=sys.stderr)\nraise OSError\n",
    ],
)
def test_failure_reads_as_in_python(command, source):
    Path("train.py").write_text(source)
    expected, ran = python("train.py"), command("train.py")
    assert ran.status == expected.returncode != 0
    assert ran.err.partition("\ntorch-fake: ")[0] == expected.stderr


def test_source_with_byte_order_mark_and_windows_line_ends(command):
    Path("train.py").write_bytes("print('é')\r\n".encode("utf-8-sig"))
    assert command("train.py")[:2] == (0, "é\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "missing.py"),
        (["-m", "no_such_module"], "no_such_module"),
        (["--gpu", "z80", "train.py"], "h100"),
        (["--assume", "train.py=1", "train.py"], "FILE:LINE=VALUE"),
        (["--assume", "train.py:1=maybe", "train.py"], "true, false"),
        (["--nproc-per-node", "2", "--rank", "2", "train.py"], "from 0 to 1"),
        (["--rank", "1", "train.py"], "--nproc-per-node"),
        (["--scratch", "train.py", "train.py"], "train.py"),
    ],
)
def test_bad_usage(command, arguments, message):
    Path("train.py").write_text("print('ran')")
    ran = command(*arguments)
    assert (ran.status, ran.out) == (2, "")
    assert message in ran.err


def test_help_does_not_import_torch():
    ran = python("-X", "importtime", "-m", "torch_fake", "run", "--help")
    assert "--assume" in ran.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}


def test_machine_follows_the_options(run):
    source = "import torch; print(torch.cuda.device_count(), torch.cuda.get_device_name())"
    assert run(source).out.startswith("1 NVIDIA A100")
    assert run(source, "--gpu", "h100", "--gpus", "4").out.startswith("4 NVIDIA H100")


def test_steps_stops_cleanly(run):
    ran = run(LOOP, "--steps", "2")
    assert ran.out == "step 0\nstep 1\ncleaned up\n"
    assert "stopped after 2 optimizer steps" in ran.err
    assert "Traceback" not in ran.err
    assert "finished after 5 optimizer steps" in run(LOOP, "--steps", "9").err


def test_optimizers_that_take_turns_share_a_step(run):
    source = """
    import torch
    class Wrapped(torch.optim.SGD):
        def step(self):
            print("second")
            super().step()
    first, second = (kind([torch.ones(2, requires_grad=True)]) for kind in (torch.optim.SGD, Wrapped))
    while True:
        print("first")
        first.step()
        second.step()
    """
    assert run(source, "--steps", "2").out.split() == ["first", "second"] * 2


def test_interrupt_still_gives_a_summary(run):
    assert "was interrupted" in run("raise KeyboardInterrupt", status=130).err


def test_every_thread_is_in_the_mode_and_is_waited_for(run):
    source = """
    import _thread, atexit, threading, time, torch
    from concurrent.futures import ThreadPoolExecutor
    def report(name, wait=0):
        time.sleep(wait)
        open(name, "w").close()
        print(f"{name} {torch.ones(1 << 30, device='cuda').device}\\n", end="")
    class Mine(threading.Thread):
        def run(self):
            threading.Timer(0.05, report, ["nested"]).start()
    done = threading.Event()
    _thread.start_new_thread(lambda: (report("bare"), done.set()), ())
    done.wait()
    atexit.register(report, "exit")
    Mine().start()
    pool = ThreadPoolExecutor()
    pool.submit(report, "pool", 0.05)
    """
    lines = run(source).out.splitlines()
    assert sorted(lines) == [f"{name} cuda:0" for name in ("bare", "exit", "nested", "pool")]
    assert lines[-1] == "exit cuda:0"
    assert os.listdir() == ["train.py"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_progress_shows_on_a_quiet_terminal_and_gives_way(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    terminal, deadline = Terminal(), time.monotonic() + 30
    with progress.showing_progress(lambda: "working", terminal, terminal):
        while "working" not in terminal.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
        print("half a line", end="")
        time.sleep(0.3)
    assert terminal.getvalue().endswith("working\r\x1b[Khalf a line")


def test_no_progress_in_a_log(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    log = io.StringIO()
    with progress.showing_progress(lambda: "working", log, log):
        time.sleep(0.3)
    assert log.getvalue() == ""
