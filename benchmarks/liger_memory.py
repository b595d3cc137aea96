"""Peak memory of Liger's Triton kernels, against the figures that Liger publishes.

Usage: python benchmarks/liger_memory.py LIGER_CHECKOUT [KERNEL ...]

Liger's memory changes between versions, so each row runs with the source and the benchmark script of the commit that
added it to `benchmark/data/all_benchmark_data.csv`. Needs triton and transformers.
"""

from __future__ import annotations

import argparse
import collections
import csv
import gc
import importlib
import io
import json
import multiprocessing
import re
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import torch

from torch_fake import FakeTensorMode

REVISION, DATA = "ead96b618e5c67bddc6a6e9bcb99bfe6b5ab661c", "benchmark/data/all_benchmark_data.csv"
PRESETS = {"A100": "a100", "H100": "h100", "B200": "b200", "3090": "rtx3090", "4090": "rtx4090"}
Row = dict[str, str]


def git(checkout: str, *arguments: str) -> bytes:
    return subprocess.run(["git", "-C", checkout, *arguments], capture_output=True, check=True).stdout


def rows_by_commit(checkout: str) -> dict[tuple[str, str], list[Row]]:
    blamed = [
        line.split(") ", 1) for line in git(checkout, "blame", "-lsw", REVISION, "--", DATA).decode().splitlines()
    ]
    groups = collections.defaultdict(list)
    for (origin, _), row in zip(blamed[1:], csv.DictReader(line for _, line in blamed), strict=True):
        if row["metric_name"] == "memory" and row["kernel_provider"].startswith("liger"):
            groups[row["kernel_name"], origin.split()[0]].append(row)
    return groups


def peak_of_third_call(function: Any, *args: Any, **kwargs: Any) -> list[float]:
    """It stands for Liger's median of ten."""
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        function()
    return [torch.cuda.max_memory_allocated() / 2**20] * 3


def predict(script: Any, row: Row) -> float:
    utils = importlib.import_module("utils")
    config = json.loads(row["extra_benchmark_config_str"])
    for name, value in config.items():
        if str(value).startswith("torch."):
            config[name] = getattr(torch, value.removeprefix("torch."))
    (measure,) = {each for name, each in vars(script).items() if re.fullmatch(r"bench_memory\w*(?<!_config)", name)}
    gc.collect()
    arguments = int(row["x_value"]), row["kernel_provider"], row["kernel_operation_mode"], config
    return measure(utils.SingleBenchmarkRunInput(*arguments)).y_50


def compare(checkout: str, kernel: str, commit: str, rows: list[Row]) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with tarfile.open(fileobj=io.BytesIO(git(checkout, "archive", commit, "*.py"))) as archive:
            archive.extractall(folder, filter="data")
        (folder / "src/liger_kernel/transformers/__init__.py").write_text("")  # it patches an old transformers
        (folder / "src/liger_kernel/__init__.py").touch()  # or an installed Liger comes first
        sys.path[:0] = [str(folder / part) for part in ("src", "benchmark/scripts", "")]
        gpu = next(preset for part, preset in PRESETS.items() if part in rows[0]["gpu_name"])
        try:
            scripts = sorted(folder.glob("benchmark/scripts/benchmark_*.py"))
            path = next(each for each in scripts if f'"{kernel}"' in each.read_text())
            with FakeTensorMode(gpu=gpu, allow_non_fake_inputs=True) as mode:
                mode.assumptions.healthy = True
                importlib.import_module("utils")._test_memory = peak_of_third_call  # type: ignore[attr-defined]
                script = importlib.import_module(path.stem)
                errors = [predict(script, row) / float(row["y_value_50"]) - 1 for row in rows]
        except Exception as error:
            print(f"{kernel:32} {len(rows):3} rows did not run: {error!r:.200}", flush=True)
            return
    close, median, worst = sum(abs(each) <= 0.05 for each in errors), statistics.median(errors), max(errors, key=abs)
    print(f"{kernel:32} {close:3} of {len(rows):3} within 5%, median {median:+.1%}, worst {worst:+.1%}", flush=True)
    for note in mode.notes:
        if "Triton" in note.text:
            print("   ", note.text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("kernels", nargs="*")
    args = parser.parse_args()
    with FakeTensorMode():
        importlib.import_module("transformers.models.llama.modeling_llama")  # once, for all the forks
    for (kernel, commit), rows in rows_by_commit(args.checkout).items():
        if kernel in args.kernels or not args.kernels:
            child = multiprocessing.get_context("fork").Process(
                target=compare, args=(args.checkout, kernel, commit, rows)
            )
            child.start()
            child.join()


if __name__ == "__main__":
    main()
