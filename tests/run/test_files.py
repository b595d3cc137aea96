import functools
import http.server
import importlib
import json
import os
import re
import sqlite3
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.parametrize("overlay", ["kernel", "python"])


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*") if path.name != "train.py"}


@pytest.fixture
def dry(run):
    """Like `run`, and checks that the project's files are as they were."""
    Path("checkpoints/1").mkdir(parents=True)
    Path("checkpoints/1/state").write_text("one")
    Path("log.txt").write_text("old\n")
    torch.save({"weight": torch.ones(3)}, "model.pt")

    def call(*arguments, **options):
        before = contents()
        ran = run(*arguments, **options)
        assert contents() == before
        return ran

    return call


@pytest.fixture
def hub():
    """The address of a local server that has one small file under every name."""
    pytest.importorskip("huggingface_hub")

    class OneFile(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for name, value in {"ETag": '"abc"', "X-Repo-Commit": "a" * 40, "Content-Length": "2"}.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"{}")

    with http.server.HTTPServer(("127.0.0.1", 0), OneFile) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_checkpoints_are_read_back_and_left_in_the_scratch_folder(dry):
    source = """
    import glob, os, shutil, torch
    print(torch.load("model.pt")["weight"].shape)
    os.makedirs("checkpoints/2")
    for path in ("model.pt", "checkpoints/2/state"):
        torch.save({"weight": torch.randn(5, device="cuda"), "best": torch.randn(9).sum().item()}, path)
    shutil.rmtree("checkpoints/1")
    loaded = torch.load("model.pt")
    print(loaded["weight"].shape, loaded["best"], glob.glob("checkpoints/*/*"))
    """
    ran = dry(source)
    assert ran.out == "torch.Size([3])\ntorch.Size([5]) ? ['checkpoints/2/state']\n"
    assert Path(re.search(r"scratch folder (.*)", ran.err)[1], "checkpoints/2/state").is_file()
    assert re.search(r"Left as is .*checkpoints/1.*model.pt", ran.err)


def test_nothing_is_left_by_a_run_that_writes_nothing(dry, project):
    assert "scratch" not in dry("print(open('log.txt').read())").err
    assert os.listdir(project.parent / "scratch") == []


def test_writers_of_the_standard_library(dry):
    source = """
    import bz2, gzip, io, logging, os, pathlib, shutil, tarfile, tempfile, zipfile
    handler = logging.FileHandler("log.txt")
    handler.emit(logging.makeLogRecord({"msg": "new"}))
    handler.close()
    print(open("log.txt").read().split(), open("log.txt").name)
    for opener in (bz2.open, gzip.open, tarfile.open, zipfile.ZipFile, io.FileIO):
        opener("model.pt", "w").close()
    assert isinstance(open("model.pt", "rb", buffering=0), io.FileIO)
    with tempfile.NamedTemporaryFile(dir="checkpoints"), tempfile.TemporaryFile(dir="checkpoints"):
        pass
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree("checkpoints/1", folder + "/copy")
        os.rename(folder + "/copy", "checkpoints/2")
        shutil.move("checkpoints/1", folder)
    os.link("checkpoints/2/state", "hard")
    os.chmod("log.txt", 0o400)
    print(sorted(map(str, pathlib.Path("checkpoints").rglob("*"))))
    left_open = [open("checkpoints/2/state", "w")]
    left_open[0].write("flushed at exit")
    """
    ran = dry(source)
    assert ran.out == "['old', 'new'] log.txt\n['checkpoints/2', 'checkpoints/2/state']\n"
    assert os.stat("log.txt").st_mode & 0o200
    assert Path(re.search(r"scratch folder (.*)", ran.err)[1], "checkpoints/2/state").read_text() == "flushed at exit"


def test_numpy_safetensors_and_tokenizers(dry):
    for name in ("numpy", "safetensors", "tokenizers"):
        pytest.importorskip(name)
    source = """
    import numpy as np, os, safetensors.numpy, safetensors.torch, tokenizers, torch
    np.memmap("log.txt", np.uint8, "r+")[:] = 65
    np.arange(3, dtype=np.uint8).tofile("model.pt")
    print(open("log.txt").read(), np.fromfile("model.pt", np.uint8))
    np.savetxt("log.txt", [7])
    assert np.loadtxt("log.txt") == 7
    safetensors.numpy.save_file({"w": np.ones(2)}, "model.pt")
    print(safetensors.numpy.load_file("model.pt"))
    safetensors.torch.save_file({"w": torch.randn(4, device="cuda")}, "model.pt")
    print(safetensors.torch.load_file("model.pt")["w"].shape)
    os.mkdir("new")
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).save("new/tokenizer.json")
    print(tokenizers.Tokenizer.from_file("new/tokenizer.json").get_vocab())
    """
    assert dry(source).out == "AAAA [0 1 2]\n{'w': array([1., 1.])}\ntorch.Size([4])\n{'a': 0}\n"


def test_sqlite_works_on_a_copy(dry):
    with closing(sqlite3.connect("runs.db")) as database, database:
        database.execute("create table runs as select 1 as id")
    source = """
    import sqlite3
    with sqlite3.connect("runs.db") as database:
        database.execute("insert into runs values (2)")
    print(sqlite3.connect("file:runs.db?mode=ro", uri=True).execute("select * from runs").fetchall())
    sqlite3.connect(":memory:").execute("create table t (x)")
    """
    assert dry(source).out == "[(1,), (2,)]\n"


COMMANDS = """
import os, subprocess
os.system("mkdir -p 'my runs' && cp log.txt 'my runs'; ls checkpoints/*/* | xargs rm -f; echo new >> $PWD/log.txt")
subprocess.run("chmod 600 model.pt; touch -d 2001-01-01 model.pt; mv model.pt old.pt", shell=True)
open("mine", "w").write("mine")
print(sorted(os.listdir()), os.listdir("checkpoints/1"), subprocess.getoutput("cat log.txt mine 2>/dev/null").split())
"""


def test_programs_share_the_scripts_files_or_are_named_beside_the_verdict(dry, overlay):
    before = os.stat("model.pt")
    ran = dry(COMMANDS)
    assert os.stat("model.pt").st_ctime_ns == before.st_ctime_ns
    if overlay == "kernel":
        names = ["checkpoints", "log.txt", "mine", "my runs", "old.pt", "train.py"]
        assert ran.out == f"{names} [] ['old', 'new', 'mine']\n" and "Refused" not in ran.err
    else:
        assert re.search("rm could not change .*checkpoints/1/state", ran.err) and "saw the real files" in ran.err


def test_native_code_changes_no_real_file(dry, overlay):
    source = """
    import ctypes, os
    libc = ctypes.CDLL(None)
    os.fchmod(os.open("log.txt", os.O_RDONLY), 0o600)
    print(libc.chmod(b"model.pt", 0o600), libc.utime(b"model.pt", None), libc.truncate(b"log.txt", 0))
    print(libc.link(b"log.txt", os.environb[b"TMPDIR"] + b"/link"), libc.rename(b"model.pt", b"other.pt"))
    """
    before = [os.stat(name).st_ctime_ns for name in ("model.pt", "log.txt")]
    ran = dry(source)
    assert [os.stat(name).st_ctime_ns for name in ("model.pt", "log.txt")] == before
    assert ran.out == ("0 0 0\n-1 0\n" if overlay == "kernel" else "-1 -1 -1\n-1 -1\n")
    assert ("native code could not change" in ran.err) == (overlay == "python")


def test_shared_memory_works_and_its_real_files_stay(run):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "data").write_text("real")
        ran = run(f"""
        import multiprocessing.shared_memory, os
        os.system("echo dry > {folder}/data; echo dry > {folder}.new")
        with multiprocessing.get_context("fork").Lock():
            print(os.path.exists("{folder}.new"))
        """)
        assert (ran.out, Path(folder, "data").read_text()) == ("True\n", "real") and not Path(f"{folder}.new").exists()


def test_datasets_caches_nothing_that_the_script_computed(dry, project):
    pytest.importorskip("datasets")
    Path("rows.csv").write_text("x\n1\n2\n")
    ran = dry("""
    import datasets, torch
    rows = datasets.Dataset.from_csv("rows.csv", cache_dir="cache")
    rows = rows.map(lambda row: {"y": row["x"] * 2, "e": torch.randn(2).tolist()})
    rows.save_to_disk("saved")
    print(datasets.load_from_disk("saved")[:]["y"], len(rows.cache_files))
    """)
    assert ran.out == "[2, 4] 1\n"


def test_reports_are_real(run):
    run("import torch; torch.ones(2, device='cuda') * 2", "--json", "r.json", "--html", "r.html", "--trace", "t.json")
    assert json.loads(Path("r.json").read_text())["fits"] and json.loads(Path("t.json").read_text())["traceEvents"]
    assert "<html" in Path("r.html").read_text()


def test_allow_writes(run):
    ran = run("open('data/real', 'w').close(); open('other', 'w').close()", "--allow-writes", "data")
    assert set(contents()) == {Path("data"), Path("data/real")}
    assert "1 file: other" in ran.err


def test_downloads_reach_the_real_cache(run, monkeypatch, project, hub):
    monkeypatch.setenv("TORCH_HOME", str(project / "cache"))
    ran = run(f"""
    import os, torch
    os.makedirs(torch.hub.get_dir())
    for path in "cache/hub/weights", "elsewhere":
        torch.hub.download_url_to_file("{hub}/weights", path, progress=False)
    open("cache/hub/computed", "w").close()
    """)
    assert {str(path): data for path, data in contents().items() if data is not False} == {"cache/hub/weights": b"{}"}
    assert re.search("Downloaded +1 file", ran.err)


def test_hub_cache_takes_only_what_was_downloaded(run, hub):
    source = f"""
    import huggingface_hub as hub
    options = {{"cache_dir": "cache", "endpoint": {hub!r}, "token": False}}
    print(open(hub.hf_hub_download("some/model", "config.json", local_dir="local", **options)).read())
    hub.hf_hub_download("some/model", "config.json", **options)
    for turn in range(2):
        open(hub.hf_hub_download("other/model", "config.json", **options), "w").write("changed")
    hub.hf_hub_download("other/model", "config.json", **options)
    hub.HfApi(endpoint={hub!r}, token=False).create_repo("some/copy")
    """
    ran = run(source, status=1)
    assert "a dry run does not change repositories" in ran.err
    assert ran.out == "{}\n"
    assert not Path("local").exists()
    cached = functools.partial(importlib.import_module("huggingface_hub").try_to_load_from_cache, cache_dir="cache")
    assert Path(cached("some/model", "config.json")).read_text() == "{}"
    assert cached("other/model", "config.json") is None and b"changed" not in contents().values()


def test_python_children_of_every_kind_join_the_run(dry, overlay):
    ran = dry("""
    import multiprocessing, os, subprocess, sys, torch

    def child():
        open("log.txt", "a").write("child")
        print(torch.ones(2, device="cuda").device, flush=True)

    if __name__ == "__main__":
        for kind in ("fork", "spawn"):
            process = multiprocessing.get_context(kind).Process(target=child)
            process.start()
            process.join()
        open("other.py", "w").write("import train; train.child()")
        assert os.system(f"cd . && A=1 nice {sys.executable} -umother") == 0
        subprocess.run([sys.executable, "-"], input=b"import other", env={}, check=True)
        print(open("log.txt").read().split())
    """)
    assert ran.out == "cuda:0\n" * 4 + f"['old', '{'child' * 4}']\n"


def test_fakes_do_not_replace_a_real_checkpoint_in_an_allowed_folder(run, project):
    for folder in "data", "other":
        (project / folder).mkdir()
        (project / folder / "best.pt").write_bytes(b"trained weights")
    paths = "other/best.pt", "data/new.pt", "data/best.pt"
    source = f"import torch\nfor path in {paths}: torch.save(torch.randn(2), path)"
    assert "would destroy a real file" in run(source, "--allow-writes", "data", status=1).err
    assert (project / "data" / "new.pt").exists()
    assert {(project / folder / "best.pt").read_bytes() for folder in ("data", "other")} == {b"trained weights"}
