"""Each stated limit of the commands gives a quick, clear refusal, and a large job below it stays cheap."""

import contextlib
import io
import json
import os
from pathlib import Path

import pytest
from capped import within_caps

import torch_fake.planner.trials
import torch_fake.runner.session  # noqa: F401  (loaded once, and not by each child)
from torch_fake.cli import main

LARGEST = 2**31 - 1
LOGITS = "import numpy as np, torch; logits = torch.randn(2000, 2048, 50_000).numpy()\n"


def expect(line, status, message):
    def attempt():
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            try:
                actual = main(line.split())
            except SystemExit as error:
                actual = error.code
        assert actual == status and message in output.getvalue(), output.getvalue()

    within_caps(attempt, mebibytes=384)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run --gpus 128 model.py", 2, "at most 127 GPUs"),
        ("run --nproc-per-node 128 model.py", 2, "at most 127 GPUs"),
        (f"run --nproc-per-node 8 --nnodes {LARGEST} model.py", 2, "at most 1,048,576 ranks"),
        (f"run --steps {'9' * 5000} model.py", 2, "to 2**31 - 1"),
        (f"run --context-mib {LARGEST + 1} model.py", 2, "to 2**31 - 1"),
        (f"inspect model.py:build --shard {LARGEST}", 2, "at most 1,048,576 ranks"),
        (f"inspect model.py:build --batch {LARGEST + 1}", 2, "to 2**31 - 1"),
        (f"inspect model.py:build --batch {LARGEST} --sequence {LARGEST}", 2, "at most 2**48 elements"),
        (f"inspect model.py:build --input-shape {LARGEST},{LARGEST},1", 2, "at most 2**48 elements"),
        (f"inspect model.py:build --batch {LARGEST} --sequence 1024", 3, "Does not fit"),
        ("inspect model.py:build --max-batch", 0, "16777216 fits, and the search goes no higher"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_options(project, line, status, message):
    Path("model.py").write_text("import torch\ndef build(): return torch.nn.Linear(1, 1)")
    expect(line, status, message)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [("--sequence 65", 2, "positions for 64 tokens, not 65"), (f"--batch {LARGEST}", 3, "Does not fit")],
)
def test_tokens_for_inspect(project, options, status, message):
    pytest.importorskip("transformers.models.gpt2.modeling_gpt2")
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 50, "n_positions": 64}
    Path("config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    expect(f"inspect config.json {options}", status, message)


@pytest.mark.parametrize(
    ("statement", "value", "message"),
    [
        ("torch.randn(1 << 30).tolist()", "true", "more than 16,777,216 values"),
        ("logits.tolist()", "true", "at most 16,777,216 elements"),
        ("np.percentile(logits, 5)", "true", "at most 16,777,216 elements"),
        ("logits[logits > 0]", "max", "at most 16,777,216 elements"),
        ("np.bincount(logits[0, 0].astype(int))", "99999999999", "at most 16,777,216 elements"),
        ("torch.randn(9).nonzero()", "9" * 30, "must be from 0 to 9"),
        ("logits + logits[:5]", "true", "(2000,2048,50000) (5,2048,50000)"),
        (
            "[*torch.utils.data.DataLoader([0], collate_fn=lambda _: bool(torch.rand(65)[0]))]",
            "max",
            "train.py:2=false",
        ),
    ],
)
def test_unknown_data(project, statement, value, message):
    pytest.importorskip("numpy")
    Path("train.py").write_text(LOGITS + statement)
    expect(f"run --strict --assume train.py:2={value} train.py", 1, message)


def test_metrics_of_very_large_unknown_arrays_take_no_memory(project):
    pytest.importorskip("numpy")
    source = """
everything = np.concatenate([logits, logits[[0, 1]]]).astype(np.float16)
shifted = np.exp(everything - everything.max(-1, keepdims=True))
print(np.argmax(shifted, -1).flatten().shape, shifted.dtype, shifted.mean(), (logits[0] @ logits[1].T).shape)
"""
    Path("train.py").write_text(LOGITS + source)
    expect("run train.py", 0, "(4100096,) float16 ? (2048, 2048)")


def test_deleting_a_file_in_each_of_many_folders_takes_linear_time(project):
    for number in range(2000):
        os.mkdir(str(number))
        Path(str(number), "old").touch()
    source = (
        "import os\nfor at in range(2000): os.remove(f'{at}/old'); assert not os.listdir(str(at)) + os.listdir(str(at))"
    )
    Path("train.py").write_text(source)
    expect("run train.py", 0, "and 1,997 more")
