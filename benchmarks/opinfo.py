"""Fakes against real CPU tensors on torch's own operator samples, by the comparison that the tests use.

    python benchmarks/opinfo.py [--samples N] [SUITE ...]

It needs the `test` extra. Exits with 1 if a sample differs.
"""

import argparse
import sys
import warnings
from pathlib import Path

import torch

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path[:0] = [str(TESTS), str(TESTS / "rules")]
from opinfo_comparison import SUITES, compare, op_db  # noqa: E402


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(SUITES), metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--samples", type=int, default=3, metavar="N", help="at most this many for each operator")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    all_match = True
    for suite in args.suites:
        results = [compare(suite, op, args.samples) for op in op_db]
        compared = sum(count for count, _ in results)
        differences = [difference for _, found in results for difference in found]
        print(*differences, f"{suite}: {compared - len(differences):,} of {compared:,} match", sep="\n", flush=True)
        all_match &= not differences
    return int(not all_match)


if __name__ == "__main__":
    sys.exit(main())
