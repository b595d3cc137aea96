"""The fitted parameters and their measured error, as benchmarks/kernel_times.py wrote them."""

from __future__ import annotations

import functools
import json
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_fake.costs.calls import OpCall
from torch_fake.costs.pricing import KernelTime, time_on
from torch_fake.costs.speeds import Card, Constants, Speeds
from torch_fake.cuda.presets import GpuPreset

PARAMETERS_PATH = Path(__file__).with_name("parameters.json")
FORMAT_VERSION = 1


@dataclass(frozen=True)
class MeasuredError:
    """The relative error of kernel times on rows of one data set that took no part in the fit."""

    source: str
    rows: int
    median: float
    ninetieth_percentile: float
    families: tuple[str, ...]
    dtypes: tuple[str, ...]


@dataclass(frozen=True)
class Accuracy:
    """How far a preset's estimates can be trusted. `str()` gives a sentence for reports."""

    preset: str
    measured: tuple[MeasuredError, ...]
    same_chip_as: str | None = None

    @property
    def calibrated(self) -> bool:
        return bool(self.measured)

    @property
    def median_error(self) -> float | None:
        """The worst median among the data sets, or None without any."""
        return max((error.median for error in self.measured), default=None)

    def __str__(self) -> str:
        if not self.calibrated:
            origin = f"the {self.same_chip_as}" if self.same_chip_as else "other cards"
            return f"not calibrated for {self.preset}: efficiencies come from {origin}, and the error is unknown"
        parts = (
            f"{error.median:.0%} on {error.rows} held-out {'/'.join(error.dtypes)} kernels from {error.source}"
            for error in self.measured
        )
        return f"median error per kernel: {', '.join(parts)}"


def kernel_time(preset: GpuPreset, call: OpCall) -> KernelTime:
    """How long the GPU is busy with `call`. This leaves out the host's time. Collectives have their own function."""
    return time_on(_speeds(preset), call)


def accuracy(preset: GpuPreset) -> Accuracy:
    measured = (
        MeasuredError(**{**entry, "families": tuple(entry["families"]), "dtypes": tuple(entry["dtypes"])})
        for entry in _parameters()["errors"].get(preset.key, ())
    )
    return Accuracy(preset.key, tuple(measured), preset.same_chip_as)


@functools.cache
def _parameters() -> dict[str, Any]:
    parameters: dict[str, Any] = json.loads(PARAMETERS_PATH.read_text())
    if parameters["version"] != FORMAT_VERSION:
        raise ValueError(f"{PARAMETERS_PATH} has version {parameters['version']}: rerun benchmarks/kernel_times.py")
    return parameters


@functools.cache
def _speeds(preset: GpuPreset) -> Speeds:
    cards = _parameters()["cards"]
    typical = {name: statistics.median(card[name] for card in cards.values()) for name in vars(Card())}
    card = cards.get(preset.same_chip_as or preset.key, typical)
    return Speeds(preset, Card(**card), Constants(**_parameters()["costs"]))
