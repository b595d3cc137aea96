"""The limits of docs/checkpoints.md and docs/distributed.md, under caps on memory and time."""

import contextlib
import io
import json
import os
import struct
import weakref
import zipfile

import pytest
import torch
import torch.distributed as dist
from capped import within_caps

from torch_fake import DataDependentOutputException, FakeTensorError, FakeTensorMode, as_rank

TERABYTE = 1 << 40


@pytest.fixture
def safetensors():
    return pytest.importorskip("safetensors.torch")


def refuses(context, error, message, call):
    def program():
        with context, pytest.raises(error, match=message):
            call()

    within_caps(program)


def with_holes(path, start, size):
    """A file that takes no room on disk."""
    path.write_bytes(start)
    os.truncate(path, len(start) + size)
    return path


def one_large_tensor(path, code):
    header = json.dumps({"large": {"dtype": code, "shape": [TERABYTE // 4], "data_offsets": [0, TERABYTE]}}).encode()
    return with_holes(path, struct.pack("<Q", len(header)) + header, TERABYTE)


def test_weights_are_not_read(safetensors, tmp_path):
    path = one_large_tensor(tmp_path / "weights", "F32")
    message = "a checkpoint"
    refuses(
        FakeTensorMode(), DataDependentOutputException, message, lambda: safetensors.load_file(path)["large"][0].item()
    )


def test_a_data_set_may_be_larger_than_memory(safetensors, tmp_path):
    def read():
        assert safetensors.load_file(path)["large"][-2:].tolist() == [0, 0]

    path = one_large_tensor(tmp_path / "tokens", "I32")
    with FakeTensorMode():
        within_caps(read, mebibytes=(TERABYTE >> 20) + 256)  # of addresses
    refuses(FakeTensorMode(), DataDependentOutputException, "a checkpoint", read)


def test_saving_a_loaded_data_set_does_not_read_it(safetensors, tmp_path):
    def save_again():
        torch.save(safetensors.load_file(path), saved := io.BytesIO())
        assert saved.tell() < 10_000

    path = one_large_tensor(tmp_path / "tokens", "I32")
    with FakeTensorMode():
        within_caps(save_again)


def test_a_data_set_of_many_examples_holds_no_files_open(monkeypatch, tmp_path):
    def program():
        with FakeTensorMode():
            examples, open_files = torch.load(tmp_path / "examples.pt"), len(os.listdir("/proc/self/fd"))
            assert examples[-1]._contents.value.data is None
            assert [example[0].item() for example in examples] == list(range(50))
            assert len(os.listdir("/proc/self/fd")) == open_files

    monkeypatch.setattr("torch_fake.integrations.checkpoints.sources._READ_AT_ONCE_PER_FILE", 1000)
    torch.save([torch.full((100,), number) for number in range(50)], tmp_path / "examples.pt")
    within_caps(program)


def test_large_integers_in_a_compressed_archive_are_unknown(tmp_path):
    torch.save(torch.zeros((1 << 24) + 1, dtype=torch.uint8), plain := io.BytesIO())
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED, 1) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    refuses(
        FakeTensorMode(), DataDependentOutputException, "a checkpoint", lambda: torch.load(tmp_path / "a.pt")[0].item()
    )


@pytest.mark.parametrize(
    ("start", "cause"), [(b"GGUF\3\0\0\0", "a GGUF file"), (b"PK\3\4\0\0\1\1", "truncated|zip archive")]
)
def test_a_large_file_of_another_kind_is_named(safetensors, tmp_path, start, cause):
    path = with_holes(tmp_path / "model", start, TERABYTE)
    for load in torch.load, safetensors.load_file:
        refuses(FakeTensorMode(), Exception, f"model is .*({cause})", lambda load=load: load(path))


def test_a_large_real_file_is_not_replaced(tmp_path):
    path = one_large_tensor(tmp_path / "weights", "F32")
    refuses(FakeTensorMode(), FakeTensorError, "would destroy a real file", lambda: torch.save(torch.ones(2), path))


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize("kind", ["quantized", "symbolic"])
def test_what_cannot_be_saved(safetensors, kind):
    with FakeTensorMode() as mode:
        fake = torch.ones(mode.symint("n", 1 << 34) if kind == "symbolic" else 1 << 34)
        fake = fake if kind == "symbolic" else torch.quantize_per_tensor(fake, 0.1, 0, torch.qint8)
    refuses(mode, FakeTensorError, f"{kind}.* cannot be saved", lambda: torch.save(fake, io.BytesIO()))
    refuses(mode, FakeTensorError, f"{kind}.* cannot be saved", lambda: safetensors.save({"fake": fake}))


@contextlib.contextmanager
def large_job():
    with FakeTensorMode(), as_rank(1, nproc_per_node=8, nnodes=128):
        dist.init_process_group("nccl")
        yield


def pipeline_step():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    stage = PipelineStage(torch.nn.Linear(2, 2).cuda(), 1, 3, torch.device("cuda"), group=dist.new_group([0, 1, 2]))
    ScheduleGPipe(stage, 4).step()


ONLY_ANOTHER_RANK_KNOWS = {
    "broadcast": lambda: dist.broadcast_object_list([None], 0),
    "scatter": lambda: dist.scatter_object_list([None], None, 0),
    "receive": lambda: dist.recv_object_list([None], 0),
    "a TCP store": lambda: dist.TCPStore("127.0.0.1", 0).get("key"),
    "a file store": lambda: dist.FileStore("store", 2).wait(["key"]),
    "a hash store": lambda: dist.HashStore().get("key"),
    "pipelining": pipeline_step,
}


@pytest.mark.parametrize("name", ONLY_ANOTHER_RANK_KNOWS)
def test_nothing_waits_for_another_rank(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    refuses(large_job(), DataDependentOutputException, "another rank", ONLY_ANOTHER_RANK_KNOWS[name])


def test_collectives_that_nobody_waits_for_let_go_of_their_tensors():
    def program():
        with large_job():
            sent = []
            for _ in range(100):
                dist.all_reduce(tensor := torch.ones(1 << 30, device="cuda"), async_op=True)
                sent.append(weakref.ref(tensor._contents))
            assert sum(each() is not None for each in sent) == 16

    within_caps(program)
