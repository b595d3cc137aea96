"""What a run could change outside Python's own files: programs, native writers, child processes and servers."""

import ctypes
import http.server
import json
import os
import re
import sys
import threading
import types
from pathlib import Path

import pytest
from capped import within_caps

from torch_fake.cli import main
from torch_fake.runner.files import downloads, guard, landlock

LANDLOCK = landlock.version()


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
    assert "--allow-program convert" in run(f"import os, subprocess; {call}", status=1).err
    assert Path("real.txt").read_text() == "real"
    run(f"import os, subprocess; {call}", "--allow-program", "convert")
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
    assert ran.out == "none\n" and re.search("Not started +convert", ran.err)


def test_programs_that_change_other_machines_are_refused_also_under_a_guard(project, tool, monkeypatch):
    tool("gsutil")
    Path("train.py").write_text("import os; os.system('gsutil cp model.pt bucket')")
    monkeypatch.setattr("torch_fake.runner.files.scratch.raise_guard", lambda *paths: True)
    monkeypatch.setattr(sys, "argv", ["torch-fake", "run", "train.py"])
    within_caps(lambda: _require(main() == 1))
    assert Path("real.txt").read_text() == "real"


def _require(condition):
    assert condition


def test_a_native_library_that_is_not_listed_is_redirected(run, install):
    source = """
    import ctypes, os
    libc = ctypes.CDLL(None)
    def write_index(text, path):
        libc.write(file := libc.open(os.fsencode(path), os.O_WRONLY | os.O_CREAT, 0o644), text.encode(), len(text))
        libc.close(file)
    def read_index(path):
        libc.read(file := libc.open(os.fsencode(path), os.O_RDONLY), buffer := ctypes.create_string_buffer(9), 8)
        libc.close(file)
        return buffer.value.decode()
    """
    install("indexer", source)
    Path("index.bin").write_text("old")
    ran = run("import indexer; indexer.write_index('new', 'index.bin'); print(indexer.read_index(path='index.bin'))")
    assert (ran.out, Path("index.bin").read_text()) == ("new\n", "old")


@pytest.mark.skipif(not LANDLOCK, reason="needs Landlock")
@pytest.mark.parametrize("version", [1, 2])
def test_the_guard_of_older_kernels(project, monkeypatch, version):
    Path("real.txt").write_text("real")
    Path("train.py").write_text("""
import ctypes, os
assert ctypes.CDLL(None).unlink(b"real.txt") == ctypes.CDLL(None).open(b"real.txt", os.O_WRONLY) == -1
os.makedirs("a/b")
open("a/b/new", "w").write("new")
os.link("a/b/new", "linked")
os.rename("a/b", "b")
assert open("b/new").read() == open("linked").read() == "new"
""")
    monkeypatch.setattr(landlock, "version", lambda: min(version, LANDLOCK))
    monkeypatch.setattr(sys, "argv", ["torch-fake", "run", "train.py"])
    within_caps(lambda: _require(main() == 0), mebibytes=512)
    assert sorted(os.listdir()) == ["real.txt", "train.py"]


def test_the_guard_of_macos_passes_paths_as_parameters(monkeypatch, tmp_path):
    calls = []
    library = types.SimpleNamespace(sandbox_init_with_parameters=lambda *args: calls.append(args) or 0)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    monkeypatch.setattr(guard, "sys", types.SimpleNamespace(platform="darwin"))
    scratch, report = tmp_path.resolve() / 'odd ")', tmp_path.resolve() / "report.json"
    assert guard.raise_guard([str(scratch)], [str(report)])
    ((profile, _, parameters, _),) = calls
    assert list(parameters) == [b"PATH0", b"/dev", b"PATH1", bytes(scratch), b"PATH2", bytes(report), None]
    assert re.fullmatch(rb'.*\(deny file-write\*\) \(allow file-write\*( \(subpath \(param "PATH\d"\)\)){3}\)', profile)


def test_a_download_into_a_cache_that_is_barred_goes_to_the_scratch_folder(run, monkeypatch, project):
    def barred(*args, **kwargs):
        raise PermissionError

    Path("weights").write_text("weights")
    monkeypatch.setenv("TORCH_HOME", str(project / "cache"))
    monkeypatch.setattr(downloads, "for_real", barred)
    source = f"""
    import torch
    torch.hub.download_url_to_file({(project / "weights").as_uri()!r}, torch.hub.get_dir() + "/w", progress=False)
    print(open("cache/hub/w").read())
    """
    assert run(source).out == "weights\n" and not Path("cache").exists()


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


@pytest.fixture
def server():
    """The address of a local server, and the methods of the requests that have reached it."""
    methods = []

    class Recording(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            methods.append(self.command)
            self.send_response(204)
            self.end_headers()

        do_PUT = do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Recording) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", methods
        running.shutdown()


@pytest.mark.parametrize(
    ("client", "send"),
    [
        ("urllib.request", "urllib.request.urlopen(urllib.request.Request(url, method=method)).close()"),
        ("httpx", "httpx.request(method, url)"),
        ("aiohttp", "asyncio.run(through_aiohttp(method))"),
    ],
)
def test_uploads_are_refused_unless_allowed(run, server, monkeypatch, client, send):
    pytest.importorskip(client)
    address, methods = server
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    source = f"""
    import asyncio, os, {client}
    url = "{address}/bucket/model.pt?signature=" + "s3cret"
    async def through_aiohttp(method):
        async with aiohttp.request(method, url): pass
    print(os.environ.get("WANDB_MODE"))
    for method in ("GET", "POST", "PUT"):
        {send}
    """
    ran = run(source, status=1)
    assert (ran.out, methods) == ("disabled\n", ["GET", "POST"])
    assert "--allow-uploads" in ran.err and "s3cret" not in ran.err.partition("Traceback")[2]
    assert run(source, "--allow-uploads").out == "None\n" and methods[-1] == "PUT"
