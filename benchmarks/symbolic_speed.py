"""The first forward and backward of a 32-layer transformer with symbolic batch and sequence, beside upstream's engine.

    python benchmarks/symbolic_speed.py [--repeats N]

Each step runs in a new process, with imports done and the model built. Times are CPU time; the best turn counts.
"""

import argparse
import gc
import subprocess
import sys
import time
from typing import Any

import sympy.tensor.tensor  # noqa: F401  # sympy loads it for its first sum, which not every peer makes before the step
import torch
import torch._dynamo
from torch._subclasses import fake_tensor as upstream
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from transformer import VOCABULARY, Transformer

import torch_fake

ENGINES: dict[str, Any] = {"torch_fake": torch_fake.FakeTensorMode, "upstream": upstream.FakeTensorMode}
if hasattr(upstream, "CppFakeTensorMode"):
    ENGINES["upstream C++"] = upstream.CppFakeTensorMode


def time_steps(engine: str) -> list[float]:
    """The first step and the second."""
    mode = ENGINES[engine](shape_env=ShapeEnv())
    ids = mode.from_tensor(torch.randint(VOCABULARY, (4, 512)), static_shapes=False)
    times = []
    with mode:
        model = Transformer()
        gc.collect()
        gc.freeze()
        for _ in range(2):
            start = time.process_time()
            model(ids).backward()
            times.append(time.process_time() - start)
            model.zero_grad()
    if any(str(size).isdigit() for size in ids.shape):
        sys.exit(f"a symbol became a number: {ids.shape}")
    return times


def compare(repeats: int) -> None:
    turns: dict[str, list[list[float]]] = {engine: [] for engine in ENGINES}
    for _ in range(repeats):
        for engine in list(turns):
            done = subprocess.run([sys.executable, __file__, "--child", engine], capture_output=True, text=True)
            if done.returncode == 0:
                turns[engine].append([float(word) for word in done.stdout.split()])
            else:
                print(f"{engine} fails: {done.stderr.strip().splitlines()[-1][:120]}")
                del turns[engine]
    print(f"torch {torch.__version__}: our time, and how many times as long each peer takes")
    for step, title in enumerate(("first symbolic step", "second symbolic step")):
        best = {engine: min(times[step] for times in runs) for engine, runs in turns.items()}
        ours = best.pop("torch_fake")
        print(f"{title:24}{ours * 1e3:7.0f} ms   " + "  ".join(f"{name} {t / ours:.1f}x" for name, t in best.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--child", choices=ENGINES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(*time_steps(args.child))
    else:
        compare(args.repeats)


if __name__ == "__main__":
    main()
