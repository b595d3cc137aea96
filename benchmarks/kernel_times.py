"""Fit the kernel time model to measured kernels, and report its error on those that the fit did not see.

    python benchmarks/kernel_times.py            # the error of the shipped parameters
    python benchmarks/kernel_times.py --fit      # refit and rewrite torch_fake/analysis/timing/parameters.json
    python benchmarks/kernel_times.py --leave-out   # also refit without each H100 trace in turn

Needs numpy and the shared folder. Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import math
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import asdict
from typing import Any

import numpy as np
from kernel_rows import NEUSIGHT, TRACES, Row, load_rows
from recorded_ops import h100_traces, rerun

from torch_fake.analysis.timing import KernelTime, MeasuredError, OpCall
from torch_fake.analysis.timing.calibration import FORMAT_VERSION, PARAMETERS_PATH
from torch_fake.costs.pricing import time_on
from torch_fake.costs.speeds import Card, Constants, Speeds
from torch_fake.cuda.presets import PRESETS

MEDIAN_TARGET, TOTAL_TARGET = 0.15, 0.20
ROWS_PER_GROUP = 60  # of NeuSight's thousands for each card and file, so that they do not drown the traces
MIN_TIMED_SECONDS = 200e-6  # NeuSight's timer includes the launch, which would bias a fit to shorter rows
PRIOR_WEIGHT = 0.05
ITERATIONS = 15
HUBER_WIDTH = 0.05

Parameters = dict[str, Any]  # "costs", and "cards" by preset


def predict(parameters: Parameters, rows: Iterable[Row]) -> list[KernelTime]:
    costs = Constants(**parameters["costs"])
    cards = {key: Card(**card) for key, card in parameters["cards"].items()}
    return [time_on(Speeds(row.preset, cards[row.preset.key], costs), row.call) for row in rows]


def grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> dict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return dict(sorted(groups.items()))


def fitting_rows(rows: list[Row]) -> list[Row]:
    usable = [row for row in rows if not row.held_out]
    timed = (row for row in usable if row.source == NEUSIGHT and row.seconds > MIN_TIMED_SECONDS)
    groups = grouped(timed, lambda row: (row.preset.key, row.file)).values()
    sampled = [row for group in groups for row in random.Random(0).sample(group, min(len(group), ROWS_PER_GROUP))]
    return [row for row in usable if row.source == TRACES] + sampled


def fit(rows: list[Row]) -> Parameters:
    """Robust Gauss-Newton on log times over log parameters, each of which is drawn weakly to its default."""
    parameters = {"costs": asdict(Constants()), "cards": {key: asdict(Card()) for key in grouped(rows, _card)}}
    slots = [(table, name) for table in (parameters["costs"], *parameters["cards"].values()) for name in table]
    start = np.log([table[name] for table, name in slots])
    owners = {id(card): key for key, card in parameters["cards"].items()}
    affected = [
        [i for i, row in enumerate(rows) if owners.get(id(table), _card(row)) == _card(row)] for table, _ in slots
    ]
    measured = np.log([row.seconds for row in rows])

    def log_times(logs: np.ndarray, indices: Iterable[int]) -> np.ndarray:
        for (table, name), value in zip(slots, logs, strict=True):
            table[name] = math.exp(value)
        return np.log([time.seconds for time in predict(parameters, (rows[index] for index in indices))])

    logs, everything = start.copy(), range(len(rows))
    for iteration in range(ITERATIONS):
        base = log_times(logs, everything)
        slopes = np.zeros((len(rows), len(slots)))
        for column, nudge in enumerate(np.eye(len(slots)) * 0.02):
            indices = affected[column]
            slopes[indices, column] = (log_times(logs + nudge, indices) - base[indices]) / 0.02
            if iteration == 0:
                affected[column] = _of_the_same_operators(rows, indices, slopes[:, column])
        weighted = slopes.T * np.minimum(HUBER_WIDTH / np.maximum(abs(base - measured), 1e-9), 1)
        prior = PRIOR_WEIGHT * np.eye(len(slots))
        step = np.linalg.solve(weighted @ slopes + prior, weighted @ (measured - base) + prior @ (start - logs))
        logs += np.clip(step, -0.3, 0.3)
    for (table, name), value in zip(slots, logs, strict=True):
        table[name] = float(f"{math.exp(value):.3g}")
    return parameters


def _card(row: Row) -> str:
    return row.preset.key


def _of_the_same_operators(rows: list[Row], indices: list[int], slopes: np.ndarray) -> list[int]:
    """Most parameters matter to a few operators, and later iterations need not time the others."""
    names = {rows[index].call.name for index in indices if slopes[index]}
    return [index for index in indices if rows[index].call.name in names]


def measure(parameters: Parameters, rows: list[Row]) -> MeasuredError:
    times = predict(parameters, rows)
    errors = [abs(time.seconds / row.seconds - 1) for time, row in zip(times, rows, strict=True)]
    outputs = {row.call.outputs[0].dtype for row in rows}
    return MeasuredError(
        source=rows[0].source,
        rows=len(rows),
        median=round(statistics.median(errors), 4),
        ninetieth_percentile=round(float(np.quantile(errors, 0.9)), 4),
        families=tuple(sorted({time.family for time in times})),
        dtypes=tuple(sorted(str(dtype).removeprefix("torch.") for dtype in outputs if dtype.is_floating_point)),
    )


def write_parameters(parameters: Parameters, held_out: list[Row]) -> None:
    errors = {
        key: [asdict(measure(parameters, group)) for group in grouped(rows, lambda row: row.source).values()]
        for key, rows in grouped(held_out, _card).items()
    }
    PARAMETERS_PATH.write_text(json.dumps({"version": FORMAT_VERSION, **parameters, "errors": errors}, indent=1) + "\n")


def report_held_out(parameters: Parameters, held_out: list[Row]) -> bool:
    print(f"{'held-out rows':44}{'rows':>6}{'median':>9}{'p90':>9}")
    met = True
    for source, rows in grouped(held_out, lambda row: row.source).items():
        family = {row: time.family for row, time in zip(rows, predict(parameters, rows), strict=True)}
        groups = {source: rows, "  of at least 5 us": [row for row in rows if row.seconds >= 5e-6]}
        groups |= {f"  {name}": group for key in (_card, family.get) for name, group in grouped(rows, key).items()}
        for label, group in groups.items():
            error = measure(parameters, group)
            print(f"{label:44}{error.rows:6}{error.median:9.1%}{error.ninetieth_percentile:9.1%}")
        met &= measure(parameters, rows).median <= MEDIAN_TARGET
    return met


def trace_rows(name: str, events: list[dict[str, Any]]) -> tuple[list[Row], float]:
    """A row for each call that launched kernels, and the share of kernel time whose launch the trace recorded."""
    calls = {event["args"]["External id"]: event for event in events if event.get("cat") == "cpu_op"}
    durations: dict[Any, float] = defaultdict(float)
    for event in events:
        if event.get("cat") == "kernel":
            durations[event["args"].get("External id")] += event["dur"] * 1e-6
    rows = [
        Row(TRACES, name, PRESETS["h100"], OpCall.of(*rerun(calls[key]["name"], calls[key]["args"])), seconds)
        for key, seconds in durations.items()
        if key in calls
    ]
    return rows, sum(row.seconds for row in rows) / sum(durations.values())


def report_totals(parameters: Parameters, rows: list[Row], leave_out: bool) -> bool:
    print(f"\n{'total kernel time':32}{'covered':>8}{'measured':>12}{'absolute':>9}{'shipped':>9}{'left out':>9}")
    errors = []
    for name, events in h100_traces().items():
        calls, covered = trace_rows(name, events)
        measured = sum(row.seconds for row in calls)
        fits = [parameters, *([fit(fitting_rows([row for row in rows if row.file != name]))] if leave_out else [])]
        own = [sum(time.seconds for time in predict(fitted, calls)) / measured - 1 for fitted in fits]
        pairs = zip(predict(parameters, calls), calls, strict=True)
        absolute = sum(abs(time.seconds - row.seconds) for time, row in pairs) / measured
        print(
            f"{name:32}{covered:8.0%}{measured * 1e3:9.3f} ms{absolute:9.1%}"
            + "".join(f"{error:+9.1%}" for error in own)
        )
        errors += own
    print("Covered: kernels whose operator was recorded. Absolute: the shipped errors, not allowed to cancel.")
    print("The shipped parameters were fitted on about two thirds of these traces' shapes, among other rows.")
    return max(map(abs, errors)) <= TOTAL_TARGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--leave-out", action="store_true")
    options = parser.parse_args()
    rows, skipped = load_rows()
    held_out = [row for row in rows if row.held_out]
    print("left out:", "; ".join(f"{count} rows, {reason}" for reason, count in skipped.items()), end="\n\n")
    if options.fit:
        write_parameters(fit(fitting_rows(rows)), held_out)
    parameters = json.loads(PARAMETERS_PATH.read_text())
    met = report_held_out(parameters, held_out)
    return 0 if report_totals(parameters, rows, options.leave_out) and met else 1


if __name__ == "__main__":
    sys.exit(main())
