"""A GPU as time rules see it: a preset's nominal rates, the share of them that it reaches, and fitted constants."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from torch_fake.cuda.presets import GpuPreset

VECTOR_BYTES = 16  # the widest load, which the fast kernels need every row to be aligned to
LINK_EFFICIENCY = 0.8  # assumed, for PCIe, NVLink and the network

_FORMATS = {
    torch.float64: "float64",
    torch.complex128: "float64",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.int8: "int8",
}
# A card that reaches less than this share of its float32 peak is held back by power, and so are its tensor cores.
_UNTHROTTLED = 0.7


@dataclass(frozen=True)
class Card:
    """What is fitted for each kind of card. The defaults are where the fit starts."""

    shortest_kernel_us: float = 1.5
    memory_efficiency: float = 0.85
    compute_efficiency: float = 0.8  # includes the clock that the power limit allows


@dataclass(frozen=True)
class Constants:
    """What is fitted once for all cards. The defaults are where the fit starts. Cycles are those of one SM."""

    l2_speedup: float = 2.0
    overlap: float = 4.0  # the norm that joins two limits: 1 adds them, infinity takes the larger
    # Pointwise kernels, per element
    vectorized_cycles: float = 0.2
    strided_cycles: float = 0.5
    transposed_cycles: float = 1.0
    cat_cycles: float = 1.0
    indexing_cycles: float = 1.0
    unvectorized_latency_us: float = 1.0
    # Kernels that reduce
    reduction_latency_us: float = 2.0
    norm_row_cycles: float = 500.0
    batch_norm_efficiency: float = 0.8
    warp_softmax_cycles: float = 0.5
    block_softmax_row_cycles: float = 1000.0
    block_softmax_cycles: float = 0.5
    unaligned_softmax_slowdown: float = 1.5
    # Matrix products on ordinary cores and on tensor cores
    matmul_latency_us: float = 2.0
    core_tile_setup: float = 32.0  # a tile's prologue and epilogue, as extra steps along K
    tensor_tile_setup: float = 128.0
    core_operand_cost: float = 10.0  # loading a tile's edges, against computing its area
    tensor_operand_cost: float = 30.0
    tensor_efficiency: float = 0.75
    unaligned_load_cost: float = 1.0
    # Convolutions, relative to a matrix product of the same size
    convolution_slowdown: float = 1.2
    winograd_speedup: float = 2.0
    narrow_channel_slowdown: float = 2.0
    attention_block_setup: float = 2.0  # as extra blocks of keys


class Speeds:
    def __init__(self, preset: GpuPreset, card: Card, constants: Constants) -> None:
        self.preset, self.card, self.constants = preset, card, constants
        self.launch = card.shortest_kernel_us * 1e-6
        self.processors = preset.multi_processor_count

    def memory_time(self, nbytes: float) -> float:
        """The time to move `nbytes`. The smaller they are, the more of them the previous kernel left in L2."""
        cached = max(1 - nbytes / self.preset.L2_cache_size, 0)
        from_dram = nbytes / (self.preset.memory_bandwidth * self.card.memory_efficiency)
        return from_dram * (1 - cached + cached / self.constants.l2_speedup)

    def cycle_time(self, cycles: float) -> float:
        """The time of work that would keep one SM busy for `cycles`, spread over all."""
        return cycles / (self.processors * self.preset.clock_rate * 1000)

    def overlapped(self, first: float, second: float) -> float:
        """The roofline, with a rounded corner: near it, neither limit hides the other entirely."""
        power = self.constants.overlap
        return (first**power + second**power) ** (1 / power)

    def roofline(self, flops: float, nbytes: float, dtype: torch.dtype, *, tf32: bool = False) -> float:
        """The time of one kernel that computes in `dtype`."""
        computed = flops / self.flop_rate(self.number_format(dtype, tf32))
        return self.launch + self.overlapped(computed, self.memory_time(nbytes))

    def number_format(self, dtype: torch.dtype, tf32: bool) -> str:
        """The entry of `peak_flops` that multiplies `dtype`. Without hardware for it, that is "float32"."""
        if dtype.is_floating_point and dtype.itemsize == 1:
            wanted = "float8"
        else:
            wanted = _FORMATS.get(dtype, "tf32" if tf32 else "float32")
        return wanted if wanted in self.preset.peak_flops else "float32"

    def flop_rate(self, number_format: str) -> float:
        peak, efficiency = self.preset.peak_flops[number_format], self.card.compute_efficiency
        if on_tensor_cores(number_format):
            return peak * self.constants.tensor_efficiency * min(efficiency / _UNTHROTTLED, 1)
        return peak * efficiency


def on_tensor_cores(number_format: str) -> bool:
    return number_format not in ("float32", "float64")
