import http.server
import os
import re
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch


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


def test_file_commands_act_on_the_overlay(dry):
    source = """
    import os, subprocess
    os.system("mkdir -p 'my runs' && cp log.txt 'my runs' && rm -rf checkpoints/*; echo new >> log.txt")
    subprocess.run(["mv", "model.pt", "old.pt"], check=True)
    subprocess.run("ln -sfn old.pt latest", shell=True, check=True)
    print(sorted(os.listdir()), os.listdir("checkpoints"), os.listdir("my runs"), os.path.getsize("latest") > 0)
    print(subprocess.check_output(["cat", "log.txt"], text=True).split(), subprocess.call(["rm", "missing"]))
    """
    ran = dry(source)
    assert ran.out.splitlines() == [
        "['checkpoints', 'latest', 'log.txt', 'my runs', 'old.pt', 'train.py'] [] ['log.txt'] True",
        "['old', 'new'] 1",
    ]
    assert re.search("Started .*cat", ran.err)


@pytest.mark.parametrize("line", ["ls checkpoints/*/* | xargs rm -f", "rm $PWD/model.pt", "find . -name state -delete"])
def test_commands_that_cannot_be_redirected_are_refused(dry, line):
    assert "could change real files" in dry(f"import os; os.system({line!r})", status=1).err


def test_allow_writes(run):
    ran = run("open('data/real', 'w').close(); open('other', 'w').close()", "--allow-writes", "data")
    assert set(contents()) == {Path("data"), Path("data/real")}
    assert "1 file: other" in ran.err


def test_downloads_reach_the_real_cache(run, monkeypatch, project):
    torch.save({"weight": torch.ones(3)}, project.parent / "weights.pt")
    monkeypatch.setenv("TORCH_HOME", str(project / "cache"))
    url = (project.parent / "weights.pt").as_uri()
    assert run(f"import torch; print(torch.hub.load_state_dict_from_url({url!r})['weight'].shape)").out.endswith(
        "([3])\n"
    )
    assert Path("cache/hub/checkpoints/weights.pt").read_bytes() == (project.parent / "weights.pt").read_bytes()


def test_hub_cache_is_filled_for_real_and_not_saved_over(run, hub):
    source = f"""
    import huggingface_hub as hub
    options = {{"cache_dir": "cache", "endpoint": {hub!r}, "token": False}}
    print(open(hub.hf_hub_download("some/model", "config.json", local_dir="local", **options)).read())
    open(hub.hf_hub_download("some/model", "config.json", **options), "w").write("changed")
    hub.HfApi(endpoint={hub!r}, token=False).create_repo("some/copy")
    """
    ran = run(source, status=1)
    assert "a dry run does not change repositories" in ran.err
    assert ran.out == "{}\n"
    assert not Path("local").exists()
    cached = sys.modules["huggingface_hub"].try_to_load_from_cache("some/model", "config.json", cache_dir="cache")
    assert Path(cached).read_text() == "{}"


def test_in_a_process_of_its_own(dry):
    """Children of every kind join the run, and the kernel, where it can, stops what the overlay does not see."""
    Path("train.py").write_text("""
import ctypes, multiprocessing, os, subprocess, sys, torch
from torch_fake.runner.files import landlock

def child():
    open("log.txt", "a").write("child")
    print(torch.ones(2, device="cuda").device, flush=True)

if __name__ == "__main__":
    torch.optim.AdamW([torch.ones(1, requires_grad=True)]).step()  # torch imports much of itself here
    children = [multiprocessing.get_context(kind).Process(target=child) for kind in ("fork", "spawn")]
    for process in children:
        process.start()
        process.join()
    open("other.py", "w").write("import train; train.child()")
    assert os.system(f"A=1 {sys.executable} -m other") == 0
    print(open("log.txt").read().split())
    if landlock.version():
        assert ctypes.CDLL(None).unlink(b"model.pt") == -1
        assert subprocess.run(["tee", "model.pt"], input=b"", capture_output=True).returncode
""")
    before = contents()
    arguments = [sys.executable, "-m", "torch_fake", "run", "--scratch", "../scratch", "train.py"]
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": os.path.abspath("not made")}
    ran = subprocess.run(arguments, capture_output=True, text=True, timeout=300, env=environment)
    assert (ran.returncode, ran.stdout) == (0, "cuda:0\n" * 3 + "['old', 'childchildchild']\n"), ran.stderr
    assert contents() == before


def test_fakes_do_not_replace_a_real_checkpoint_in_an_allowed_folder(run, project):
    for folder in "data", "other":
        (project / folder).mkdir()
        (project / folder / "best.pt").write_bytes(b"trained weights")
    paths = "other/best.pt", "data/new.pt", "data/best.pt"
    source = f"import torch\nfor path in {paths}: torch.save(torch.randn(2), path)"
    assert "would destroy a real file" in run(source, "--allow-writes", "data", status=1).err
    assert (project / "data" / "new.pt").exists()
    assert {(project / folder / "best.pt").read_bytes() for folder in ("data", "other")} == {b"trained weights"}
