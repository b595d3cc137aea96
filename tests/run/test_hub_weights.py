"""Weights stay on the Hub, here a mock of it."""

import hashlib
import http.server
import io
import json
import pickle
import threading
from pathlib import Path

import pytest
import torch

constants = pytest.importorskip("huggingface_hub.constants")
safetensors = pytest.importorskip("safetensors.torch")

COMMIT = "1" * 40
STATE = {"weight": torch.full((512, 1024), 3.0), "ids": torch.arange(5), "scale": torch.tensor(0.5)}


def pickled(**options):
    torch.save(STATE, file := io.BytesIO(), **options)
    return file.getvalue()


def in_oldest_readable_format():
    """The newest torch reads only zip files with `weights_only`."""
    legacy = pickled(_use_new_zipfile_serialization=False)
    try:
        torch.load(io.BytesIO(legacy))
    except pickle.UnpicklingError:
        return pickled()
    return legacy


FILES = {
    "config.json": b"{}",
    "model.safetensors": safetensors.save(STATE),
    "pytorch_model.bin": pickled(),
    "adapter_model.bin": in_oldest_readable_format(),
    "tokens.safetensors": safetensors.save({"tokens": torch.arange(200_000)}),
    "tf_model.h5": b"weights for TensorFlow",
}


class Hub(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        path = self.path.partition("?")[0]
        if "/tree/" in path:
            listed = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in FILES.items()]
            whole = json.dumps(listed).encode()
        elif path.startswith("/api/"):
            whole = json.dumps(
                {"id": "some/net", "sha": COMMIT, "siblings": [{"rfilename": n} for n in FILES]}
            ).encode()
        else:
            whole = FILES[path.rpartition("/")[2]]
        body, asked = whole, self.server.has_ranges and self.headers["Range"]
        if asked:
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            body = whole[first : last + 1]
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(whole).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        self.server.sent += len(body)
        self.wfile.write(body)


@pytest.fixture
def server(monkeypatch):
    running = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    running.sent, running.has_ranges, running.handle_error = 0, True, lambda *_: None
    threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    running.prelude = f"""
import functools, os, torch, huggingface_hub, safetensors.numpy, safetensors.torch
options = dict(endpoint="http://127.0.0.1:{running.server_port}", cache_dir="cache", token=False)
download = functools.partial(huggingface_hub.hf_hub_download, "some/net", **options)
def show(state): print(tuple(state["weight"].shape), state["weight"].sum().item(), state["ids"].tolist(), state["scale"].item())
"""  # noqa: E501
    yield running
    running.shutdown()
    running.server_close()


def cached():
    return {path.name for path in Path("cache").glob("*/snapshots/*/*")}


@pytest.mark.parametrize(
    "line",
    [
        "show(safetensors.torch.load_file(download('model.safetensors')))",
        "show(safetensors.torch.load_file(download('model.safetensors', local_dir='here')))",
        "show(torch.load(download('pytorch_model.bin')))",
        "show(torch.load(download('adapter_model.bin')))",
    ],
)
def test_only_shapes_and_counters_are_fetched(run, server, line):
    assert run(server.prelude + line).out == "(512, 1024) ? [0, 1, 2, 3, 4] 0.5\n"
    assert server.sent < 100_000
    assert not [path for path in Path().rglob("*") if not path.is_dir() and path.name not in ("train.py", "main")]


def test_a_server_without_ranges(run, server):
    server.has_ranges = False
    ran = run(server.prelude + "show(safetensors.torch.load_file(download('model.safetensors')))")
    assert ran.out == "(512, 1024) ? [0, 1, 2, 3, 4] 0.5\n" and not cached()


def test_a_snapshot_keeps_all_but_weights(run, server):
    ran = run(server.prelude + "print(*sorted(os.listdir(huggingface_hub.snapshot_download('some/net', **options))))")
    assert set(ran.out.split()) == FILES.keys() - {"tf_model.h5"} and "not downloaded: tf_model.h5" in ran.err
    assert cached() == {"config.json", "tokens.safetensors"}
    assert len(list(Path("cache").glob("*/blobs/*"))) == 2


def test_data_keeps_its_values(run, server):
    source = """
print(safetensors.torch.load_file(download("tokens.safetensors"))["tokens"][-1].item())
print(open(download("model.safetensors", repo_type="dataset"), "rb").seek(0, 2))
print(safetensors.numpy.load_file(download("model.safetensors"))["weight"][7, 7])
"""
    assert run(server.prelude + source).out.split() == ["199999", str(len(FILES["model.safetensors"])), "3.0"]


def test_a_real_folder_gets_real_weights(run, server):
    run(server.prelude + "download('model.safetensors', local_dir='kept')", "--allow-writes", "kept")
    assert Path("kept/model.safetensors").read_bytes() == FILES["model.safetensors"]


def test_lightnings_lazy_loader_gives_fakes(run):
    pytest.importorskip("lightning")
    torch.save(STATE, "state.pth")
    source = """
    from lightning.fabric.utilities.load import _lazy_load, _materialize_tensors
    state = _materialize_tensors(_lazy_load("state.pth"))
    print(state["weight"].cuda().sum().item(), state["ids"].tolist())
    """
    assert run(source).out == "? [0, 1, 2, 3, 4]\n"
