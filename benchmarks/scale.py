"""How a run grows: with the model, its layers and its steps. The program is examples/fsdp2_llama.py.

    python benchmarks/scale.py [--only llama layers steps] [--watchers none profile sanitizer]

Each run has a fresh process. Times are CPU time, and memory is the process's peak resident size.
Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import multiprocessing
import resource
import runpy
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "fsdp2_llama.py"
RANKS, SEQUENCE = 1024, 8192
RESIDENT_LIMIT_MIB = 1536
LINEAR = 12  # the most that ten times the layers may cost
FLAT = 1.02  # the most that ten times the steps may multiply the resident size by


class Usage(NamedTuple):
    seconds: float
    resident_mib: float


def usage():
    return Usage(time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def train(layers, steps, watcher):
    """The usage after a one-layer warm-up, which pays for imports, and then after each step."""
    import torch

    import torch_fake

    llama = runpy.run_path(str(EXAMPLE))
    watchers = {"none": contextlib.nullcontext, "profile": torch_fake.profile}
    watchers["sanitizer"] = torch_fake.sanitizer.CUDASanitizer
    marks = []
    with torch_fake.FakeTensorMode(), torch_fake.as_rank(nproc_per_node=8, nnodes=RANKS // 8), watchers[watcher]():
        torch.distributed.init_process_group("nccl")
        for depth, count in (1, 1), (layers, steps):
            model, optimizer = llama["build"](llama["MODELS"]["405b"]._replace(layers=depth))
            for _ in range(count):
                llama["train_step"](model, optimizer, 1, SEQUENCE)
                marks.append(usage())
    return marks


def in_fresh_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(train, *arguments).result()


def llama(watcher):
    _, end = in_fresh_process(126, 1, watcher)
    text = f"Llama-405B, one step as one rank of {RANKS}: {end.resident_mib:.0f} MiB, {end.seconds:.1f} s in all"
    return text, end.resident_mib < RESIDENT_LIMIT_MIB


def layers(watcher):
    """With fewer layers, much of what they add is lost in the slack that the warm-up left."""
    runs = [in_fresh_process(count, 1, watcher) for count in (40, 400)]
    few, many = (Usage(end.seconds - warm.seconds, end.resident_mib - warm.resident_mib) for warm, end in runs)
    small, large = (end.resident_mib for _, end in runs)
    text = (
        f"40 and 400 layers: {few.seconds:.2f} and {many.seconds:.2f} s ({many.seconds / few.seconds:.1f}x); "
        f"{few.resident_mib:.1f} and {many.resident_mib:.1f} MiB added ({many.resident_mib / few.resident_mib:.1f}x), "
        f"{small:.0f} and {large:.0f} MiB in all"
    )
    return text, many.seconds < LINEAR * few.seconds and many.resident_mib < LINEAR * few.resident_mib


def steps(watcher):
    marks = in_fresh_process(4, 100, watcher)
    few, many = marks[10].resident_mib, marks[100].resident_mib
    return f"10 and 100 steps of 4 layers: {few:.1f} and {many:.1f} MiB ({many / few:.3f}x)", many < FLAT * few


def main():
    sections, watchers = {each.__name__: each for each in (llama, layers, steps)}, ["none", "profile", "sanitizer"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--watchers", nargs="+", choices=watchers, default=watchers)
    args, missed = parser.parse_args(), False
    for name in args.only:
        for watcher in args.watchers:
            text, is_met = sections[name](watcher)
            print(f"{'met   ' if is_met else 'MISSED'} {watcher:9} {text}", flush=True)
            missed |= not is_met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
