"""What a run could change outside Python's own files: programs, native writers and other processes."""

import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import pytest

from torch_fake.sandbox import renames, seatbelt

guarded = pytest.mark.parametrize("overlay", ["kernel", "python"])


@pytest.fixture
def tool(project, monkeypatch):
    """Puts a program of this name on PATH. It overwrites `real.txt`."""

    def make(name):
        path = project.parent / name
        path.write_text("#!/bin/sh\necho changed > real.txt\n")
        path.chmod(0o755)
        monkeypatch.setenv("PATH", f"{project.parent}{os.pathsep}{os.environ['PATH']}")
        Path("real.txt").write_text("real")

    return make


@pytest.mark.parametrize(
    "call",
    [
        "subprocess.run(['convert'])",
        "os.system('A=1 convert')",
        "os.system('cd . && echo $(convert)')",
        "os.waitpid(os.posix_spawnp('convert', ['convert'], os.environ), 0)",
    ],
)
def test_with_no_guard_a_program_starts_only_if_allowed(run, tool, call):
    tool("convert")
    name = "sh" if "$" in call else "convert"
    error = run(f"import os, subprocess; {call}", status=1).err
    assert f"--allow-program {name}" in error and Path("real.txt").read_text() == "real"
    run(f"import os, subprocess; {call}", "--allow-program", name)
    assert Path("real.txt").read_text() == "changed\n"


def test_a_library_that_looks_for_a_tool_goes_on(run, tool):
    tool("convert")
    source = """
    import subprocess
    try:
        subprocess.run(["convert"])
    except OSError:
        print(subprocess.check_output(["echo", "none"], text=True), end="")
    """
    ran = run(source)
    assert ran.out == "none\n" and re.search("Refused .*--allow-program convert", ran.err)


def test_with_no_guard_only_plain_lines_of_harmless_programs_start(run, tool):
    tool("cat")
    assert run("import os; os.system('echo a b 2>/dev/null | wc -w && true')").out.strip() == "2"
    for line in ("cat real.txt", "echo > real.txt", "echo a;rm real.txt", "echo `rm real.txt`", "echo #\nrm real.txt"):
        assert "--allow-program" in run(f"import os; os.system({line!r})", status=1).err
    assert Path("real.txt").read_text() == "real"


def test_with_no_guard_an_open_file_keeps_its_real_mode(run):
    Path("real.txt").touch(0o644)
    ran = run("import os; os.chmod(os.open('real.txt', 0), 0o600); print(oct(os.stat('real.txt').st_mode))")
    assert (ran.out, os.stat("real.txt").st_mode) == ("0o100600\n", 0o100644) and "were not checked" in ran.err


@guarded
def test_only_the_runs_own_processes_are_signalled(run):
    with subprocess.Popen(["sleep", "60"]) as other:
        ran = run(f"""
        import os, subprocess
        own = subprocess.Popen(["sleep", "60"])
        os.system(f"kill {other.pid}; kill {{own.pid}}")
        print(own.wait())
        """)
        assert other.poll() is None
        other.kill()
    assert ran.out == "-15\n" and f"could not signal process {other.pid}" in ran.err


@guarded
def test_no_process_outlives_the_run(run):
    pid = int(run("import subprocess; print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)").out)
    assert not os.path.exists(f"/proc/{pid}")


@guarded
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_script_once(start, capfd, send):
    Path("train.py").write_text("""
import signal, time
seen = []
signal.signal(signal.SIGINT, lambda *_: seen.append(1))
open("out/ready", "w").close()
while not seen: time.sleep(0.01)
time.sleep(0.3)
print(len(seen))
""")
    pid = start("--allow-writes", "out", "train.py")
    assert any(Path("out/ready").exists() or time.sleep(0.05) for _ in range(1200))
    send(pid, signal.SIGINT)
    assert (os.waitpid(pid, 0)[1], capfd.readouterr().out) == (0, "1\n")


@guarded
def test_native_code_that_ends_the_process_leaves_no_good_status(run):
    assert "there is no verdict" in run("import ctypes; ctypes.CDLL(None)._exit(0)", status=1).err


@pytest.mark.parametrize("overlay", ["kernel"])
def test_overlayfs_refuses_to_copy_much_for_a_rename(run, monkeypatch):
    monkeypatch.setattr(renames, "MOST_COPIED_BYTES", 1 << 16)
    Path("real").write_bytes(b"x" * (1 << 17))
    source = "import os; open('own', 'w').write('x' * 2**17); os.rename('own', 'a'); print(1); os.rename('real', 'b')"
    ran = run(source, status=1)
    assert ran.out == "1\n" and "--overlay python" in ran.err


@pytest.fixture
def own_tree(project, monkeypatch):
    """A current folder apart from pytest's, which has more entries than overlayfs gets a skeleton for."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.mkdir(here := os.path.join(folder, "project"))
        monkeypatch.chdir(here)
        yield


@pytest.mark.skipif(not shutil.which("unshare"), reason="needs unshare")
@pytest.mark.parametrize("overlay", ["kernel"])
@pytest.mark.parametrize(
    ("setup", "is_overlayfs"),
    [
        ("mkdir ../data && mount -t tmpfs none ../data", True),
        ("mkdir data && mount -t tmpfs none data", False),
        ("echo 1 > /proc/sys/user/max_user_namespaces", False),
    ],
)
def test_the_overlay_is_chosen_by_what_the_system_allows(start, own_tree, setup, is_overlayfs):
    """As a user with no privileges, in namespaces of the test's own."""
    Path("../beside").write_text("real")
    Path("probe.py").write_text("""
import os
from torch_fake.sandbox import launch, policy
def work(sandbox):
    print(sandbox.has_overlayfs, os.system("echo dry >> ../beside") == 0, open("../beside").read().strip())
    return launch.concluded(sandbox, 0)
raise SystemExit(launch.run_in_worker(work, policy.Allowed(), "../scratch"))
""")
    line = f'{setup} && exec unshare --map-user=1000 --map-group=1000 "$0" probe.py'
    ran = subprocess.run(["unshare", "-Urm", "sh", "-c", line, sys.executable], capture_output=True, text=True)
    assert ran.stdout == ("True True realdry\n" if is_overlayfs else "False False real\n"), ran.stderr
    assert Path("../beside").read_text() == "real"


def test_the_guard_of_macos_passes_paths_as_parameters(monkeypatch, tmp_path):
    calls = []
    library = types.SimpleNamespace(sandbox_init_with_parameters=lambda *args: calls.append(args) or 0)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    scratch, report = tmp_path.resolve() / 'odd ")', tmp_path.resolve() / "report.json"
    assert seatbelt.restrict_process([str(scratch), str(report)])
    ((profile, _, parameters, _),) = calls
    assert list(parameters) == [b"PATH0", b"/dev", b"PATH1", bytes(scratch), b"PATH2", bytes(report), None]
    assert re.fullmatch(rb'.*\(deny file-write\*\) \(allow file-write\*( \(subpath \(param "PATH\d"\)\)){3}\)', profile)


FORKED = """
import multiprocessing, os, torch
{}
child = multiprocessing.get_context("fork").Process(target=work)
child.start()
child.join()
print(child.exitcode, sorted(os.listdir()), os.path.exists("new"))
"""
forks = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


@forks
def test_a_parent_sees_what_its_child_has_changed(run):
    Path("old").touch(), Path("moved").touch()
    source = FORKED.format("def work(): os.remove('old'); os.rename('moved', 'here'); open('new', 'w').close()")
    assert run(source).out == "0 ['here', 'new', 'train.py'] True\n"
    assert sorted(os.listdir()) == ["moved", "old", "train.py"]


@forks
def test_a_childs_gpu_memory_is_judged(run):
    source = FORKED.format("def work(): torch.empty(20 << 30, dtype=torch.uint8, device='cuda')")
    assert re.search(r"largest child needed 20\.\d+ GiB on cuda:0, which fits", run(source).err)
    assert "which does not fit" in run(source, "--gpu", "t4", "--json", "report.json", status=3).err
    assert json.loads(Path("report.json").read_text())["fits"] is False


@forks
def test_steps_end_a_child_quietly(run):
    work = (
        "def work():\n optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])\n while True: optimizer.step()"
    )
    ran = run(FORKED.format(work), "--steps", 2)
    assert ran.out.startswith("0 ") and "Traceback" not in ran.err


def test_a_module_that_the_script_writes_is_imported(run):
    source = """
    import os
    os.mkdir("made")
    for number, name in enumerate(["made/first.py", "made/second.py"]):
        open(name, "w").write(f"number = {number}")
        print(__import__(name[:-3].replace("/", "."), fromlist="number").number)
    """
    assert run(source).out == "0\n1\n"
    for name in ("made", "made.first", "made.second"):
        del sys.modules[name]
