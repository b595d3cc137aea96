"""The engine's speed, as ratios to its peers measured in the same run.

    python benchmarks/engine.py [--only ops warm first llama cuda start] [--repeats N]

Times are the process's CPU time. Peers take turns, and each one's best turn counts.
"""

import argparse
import gc
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses import fake_tensor as upstream
from torch.utils._python_dispatch import TorchDispatchMode
from transformer import VOCABULARY, Transformer

import torch_fake

Work = Callable[[], object]

ENGINES: dict[str, Callable[[], Any]] = {
    "torch_fake": lambda: torch_fake.FakeTensorMode(),
    "upstream": upstream.FakeTensorMode,
    "meta": lambda: torch.device("meta"),
}
if hasattr(upstream, "CppFakeTensorMode"):
    ENGINES["upstream C++"] = upstream.CppFakeTensorMode


class EmptyMode(TorchDispatchMode):
    """The floor for any engine written in Python: the call reaches Python and returns a tensor made earlier."""

    answer = torch.empty(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.answer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def op_mix() -> dict[str, Work]:
    x, y, weight, bias = torch.randn(8, 64, 256), torch.randn(8, 64, 256), torch.randn(256, 256), torch.randn(256)
    image, kernel, ids = torch.randn(8, 16, 32, 32), torch.randn(16, 16, 3, 3), torch.empty(8, 64, dtype=torch.long)
    return {
        "add": lambda: x + y,
        "mul by a number": lambda: x * 0.5,
        "add_": lambda: x.add_(y),
        "relu": lambda: x.relu(),
        "to": lambda: x.to(torch.bfloat16),
        "view": lambda: x.view(512, 256),
        "transpose": lambda: x.transpose(1, 2),
        "slice": lambda: x[:, 1:],
        "split": lambda: x.split(128, -1),
        "cat": lambda: torch.cat((x, y), 1),
        "sum": lambda: x.sum(-1),
        "softmax": lambda: x.softmax(-1),
        "mm": lambda: weight.mm(weight),
        "linear": lambda: F.linear(x, weight, bias),
        "layer_norm": lambda: F.layer_norm(x, (256,), bias, bias),
        "conv2d": lambda: F.conv2d(image, kernel, padding=1),
        "embedding": lambda: F.embedding(ids, weight),
        "empty": lambda: torch.empty(8, 64),
    }


def seconds(work: Work, calls: int = 1) -> float:
    start = time.process_time()
    for _ in range(calls):
        work()
    return (time.process_time() - start) / calls


def best_turns(runs: dict[str, tuple[Any, Work]], calls: int, repeats: int) -> dict[str, float]:
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(repeats):
        for name, (mode, work) in runs.items():
            with mode:
                work()
                best[name] = min(best[name], seconds(work, calls))
    return best


def report(title: str, times: dict[str, float], unit: str = "ms") -> None:
    ours = times["torch_fake"]
    peers = "  ".join(f"{name} {spent / ours:5.1f}x" for name, spent in times.items() if name != "torch_fake")
    print(f"{title:44}{ours * {'ms': 1e3, 'us': 1e6}[unit]:9.1f} {unit}   {peers}", flush=True)


def prepared(build: Callable[[], Any]) -> dict[str, tuple[Any, Any]]:
    built = {}
    for name, make_mode in ENGINES.items():
        mode = make_mode()
        with mode:
            built[name] = mode, build()
    return built


def cached_ops(repeats: int) -> None:
    mixes, rows = prepared(op_mix), {}
    for op in mixes["torch_fake"][1]:
        rows[op] = best_turns({name: (mode, mix[op]) for name, (mode, mix) in mixes.items()}, 200, repeats)
        report(f"  {op}", rows[op], "us")
    means = {name: statistics.geometric_mean(row[name] for row in rows.values()) for name in ENGINES}
    report("cached ops, geometric mean", means, "us")
    real, (mode, mix) = torch.empty(0), mixes["torch_fake"]
    times = best_turns({"floor": (EmptyMode(), lambda: real + real), "add": (mode, mix["add"])}, 200, repeats)
    print(f"add costs {(times['add'] - times['floor']) * 1e6:.1f} us above an empty mode's {times['floor'] * 1e6:.1f}")


def training_step(device: str | None = None) -> Work:
    model, ids = Transformer(), torch.randint(VOCABULARY, (4, 512), device=device)
    if device == "cuda":
        model.cuda()

    def step() -> None:
        model(ids).backward()
        model.zero_grad()

    return step


def warm_step(repeats: int) -> None:
    report("32 layers, warm forward and backward", best_turns(prepared(training_step), 1, repeats))


def warm_cuda_step(repeats: int) -> None:
    runs = {"torch_fake": (torch_fake.FakeTensorMode(gpu="h100"), "cuda"), "upstream": (ENGINES["upstream"](), "cpu")}
    steps = {}
    for name, (mode, device) in runs.items():
        with mode:
            steps[name] = mode, training_step(device)
    report("the same on fake CUDA, with the allocator", best_turns(steps, 1, repeats))


def time_first_step(make_mode: Callable[[], Any]) -> float:
    with make_mode():
        return seconds(training_step())


def time_llama(make_mode: Callable[[], Any]) -> float:
    from transformers import LlamaConfig, LlamaForCausalLM

    def build_and_train() -> None:
        with make_mode():
            model, ids = LlamaForCausalLM(LlamaConfig()), torch.randint(VOCABULARY, (1, 2048))
            optimizer = torch.optim.AdamW(model.parameters())
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()

    return seconds(build_and_train)


IN_NEW_PROCESS = {"first": time_first_step, "llama": time_llama}


def in_new_processes(title: str, workload: str, repeats: int) -> None:
    times: dict[str, float] = {}
    for _ in range(repeats):
        for name in ENGINES:
            done = subprocess.run([sys.executable, __file__, "--child", workload, name], capture_output=True, text=True)
            if done.returncode == 0:
                times[name] = min(times.get(name, float("inf")), float(done.stdout.split()[-1]))
            else:
                print(f"  {name} fails: {done.stderr.strip().splitlines()[-1][:100]}")
    report(title, times)


def run_child(workload: str, name: str) -> None:
    # Upstream loads Dynamo on its first op. Imports are not what this measures, so every peer has them done.
    import torch._dynamo  # noqa: F401

    torch_fake.FakeTensorMode  # noqa: B018
    gc.collect()
    gc.freeze()
    print(IN_NEW_PROCESS[workload](ENGINES[name]))


def start_up(repeats: int) -> None:
    for statement in ("import torch_fake", "from torch_fake import FakeTensorMode"):
        program = (
            "import gc, time; a = time.process_time(); import torch; b = time.process_time();"
            # A full collection of torch's objects is about due, and would fall on whatever came next.
            f"gc.collect(); c = time.process_time(); {statement}; print((time.process_time() - c) / (b - a))"
        )
        shares = [float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(repeats)]
        print(f"`{statement}` adds {statistics.median(shares):.1%} to `import torch`")
    mode = torch_fake.FakeTensorMode()

    def enter() -> None:
        with mode:
            pass

    enter()
    print(f"entering and leaving a mode again takes {seconds(enter, 200) * 1e3:.2f} ms")


WORKLOADS: dict[str, Callable[[int], None]] = {
    "ops": cached_ops,
    "warm": warm_step,
    "cuda": warm_cuda_step,
    "first": lambda repeats: in_new_processes("32 layers, first step in a new process", "first", (repeats + 1) // 2),
    "llama": lambda repeats: in_new_processes("Llama-7B, build and one AdamW step", "llama", (repeats + 1) // 2),
    "start": start_up,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return run_child(*args.child)
    print(f"torch {torch.__version__}: our time, and how many times as long each peer takes")
    for name in args.only:
        WORKLOADS[name](args.repeats)


if __name__ == "__main__":
    main()
