"""Libraries that open files from native code read back what they wrote, and change no real file."""

import importlib.util
from pathlib import Path

import pytest

pytestmark = pytest.mark.parametrize("overlay", ["python"])  # the kernel's overlay needs no adapter

# Each library is first imported inside the run.
ROUND_TRIPS = {
    "cv2": (
        """
        assert cv2.imwrite("out/a.png", np.full((4, 6, 3), 7, np.uint8))
        video = cv2.VideoWriter("out/a.avi", cv2.VideoWriter.fourcc(*"MJPG"), 1, (16, 16))
        video.write(np.zeros((16, 16, 3), np.uint8)), video.release()
        print(cv2.imread(filename="out/a.png").sum(), os.path.getsize("out/a.avi") > 0)
        """,
        "504 True",
    ),
    "numpy": ('np.savetxt("out/a.txt", [1, 2]); print(np.loadtxt("out/a.txt"))', "[1. 2.]"),
    "pyarrow": (
        """
        import pyarrow.parquet as pq
        pq.write_table(pyarrow.table({"x": [1, 2]}), "out/a.parquet")
        with pyarrow.OSFile("out/raw", "wb") as file: file.write(b"abc")
        print(pq.read_table("out/a.parquet")["x"].to_pylist(), pq.ParquetFile("out/a.parquet").metadata.num_rows)
        print(pyarrow.memory_map("out/raw").read())
        """,
        "[1, 2] 2\nb'abc'",
    ),
    "sentencepiece": (
        """
        with open("out/a.model", "wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(["ab ba"]), model_writer=file, model_type="char", vocab_size=6, minloglevel=2
            )
        print(sentencepiece.SentencePieceProcessor(model_file="out/a.model").vocab_size())
        """,
        "6",
    ),
    "tokenizers": (
        """
        tokenizers.models.WordLevel({"a": 0}, "a").save("out")
        print(open("out/vocab.json").read())
        """,
        '{"a":0}',
    ),
    "torchvision": (
        """
        torchvision.io.write_png(torch.full((3, 2, 2), 5, dtype=torch.uint8), "out/a.png")
        torchvision.io.write_file("out/b.png", torchvision.io.read_file("out/a.png"))
        print(torchvision.io.decode_image("out/b.png").sum().item())
        """,
        "60",
    ),
}


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*") if path.name != "train.py"}


@pytest.mark.parametrize("library", ROUND_TRIPS)
def test_what_is_written_is_read_back(run, library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    source, expected = ROUND_TRIPS[library]
    ran = run(f"import os, numpy as np, torch, {library}\nos.mkdir('out')\nif True:\n        {source.strip()}")
    assert (ran.out, contents()) == (f"{expected}\n", {})


def test_h5py_updates_a_copy(run):
    h5py = pytest.importorskip("h5py")
    with h5py.File("real.h5", "w") as file:
        file["old"] = [1]
    before = contents()
    source = """
    import h5py
    with h5py.File("real.h5", "a") as file: file["new"] = [2]
    with h5py.File(name="other.h5", mode="w") as file: file["only"] = [3]
    print(list(h5py.File("real.h5")), list(h5py.File("other.h5", "r")))
    """
    assert (run(source).out, contents()) == ("['new', 'old'] ['only']\n", before)


@pytest.mark.parametrize("opener", ["open", "Environment"])
def test_lmdb_updates_a_copy(run, opener):
    lmdb = pytest.importorskip("lmdb")
    with lmdb.open("real") as store, store.begin(write=True) as change:
        change.put(b"old", b"1")
    before = contents()
    source = f"""
    import lmdb
    def show(name):
        with lmdb.{opener}(name, readonly=True) as store, store.begin() as view: print(*dict(view.cursor()))
    show("real")
    for name in "real", "other":
        with lmdb.{opener}(name) as store, store.begin(write=True) as change: change.put(b"new", b"2")
        show(name)
    """
    assert (run(source).out, contents()) == ("b'old'\nb'new' b'old'\nb'new'\n", before)
