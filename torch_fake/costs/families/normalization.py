"""Layer, group and batch norm, and softmax: kernels that pass over their data more than once."""

from __future__ import annotations

from dataclasses import replace

from torch_fake.costs.calls import OpCall
from torch_fake.costs.families.pointwise import POINTWISE
from torch_fake.costs.families.pooling import gradient_in_layout_of_input
from torch_fake.costs.families.reductions import reduction_latency
from torch_fake.costs.records import Cost, aten, define
from torch_fake.costs.scratch import Scratch
from torch_fake.costs.speeds import VECTOR_BYTES, Speeds

_NORM_THREADS = 128
_SOFTMAX_THREADS = 512
_MAX_WARP_SOFTMAX_ROW = 1024


def layer_norm_time(call: OpCall, gpu: Speeds) -> float:
    """A block takes a row and reads it twice. Backward reads everything again for the weights' gradients."""
    data = call.inputs[0]
    is_backward = "backward" in call.name
    statistics = (call.inputs if is_backward else call.outputs)[1 + is_backward :]
    rows = statistics[0].numel if statistics else data.numel // data.shape[-1]
    reread = _share_evicted(gpu, data.nbytes // rows, _NORM_THREADS) + is_backward
    moved = gpu.memory_time(call.bytes_read * (1 + reread) + call.bytes_written)
    computed = gpu.cycle_time(rows * gpu.constants.norm_row_cycles)
    return (1 + is_backward) * reduction_latency(gpu) + gpu.overlapped(computed, moved)


def batch_norm_time(call: OpCall, gpu: Speeds) -> float:
    """Gathering statistics takes a pass of its own."""
    passes = 2 if "backward" in call.name or call.option("training", "no_training" not in call.name) else 1
    moved = gpu.memory_time(passes * call.bytes_read + call.bytes_written)
    return reduction_latency(gpu) + moved / gpu.constants.batch_norm_efficiency


def softmax_time(call: OpCall, gpu: Speeds) -> float:
    """A short row stays in one warp's registers. A long one takes a block, which reads it three times."""
    constants, data = gpu.constants, call.inputs[0]
    length = data.shape[call.option("dim", -1)] if data.shape else 1
    rows, row_bytes = data.numel // length, length * data.dtype.itemsize
    if length <= _MAX_WARP_SOFTMAX_ROW:
        cycles, rereads = rows * (1 << (length - 1).bit_length()) * constants.warp_softmax_cycles, 0.0
    else:
        slowdown = constants.unaligned_softmax_slowdown if row_bytes % VECTOR_BYTES else 1
        cycles = rows * (constants.block_softmax_row_cycles + length * constants.block_softmax_cycles) * slowdown
        rereads = (1 if "backward" in call.name else 2) * _share_evicted(gpu, row_bytes, _SOFTMAX_THREADS)
    moved = gpu.memory_time(call.bytes_read * (1 + rereads) + call.bytes_written)
    return reduction_latency(gpu) + gpu.overlapped(gpu.cycle_time(cycles), moved)


def _share_evicted(gpu: Speeds, row_bytes: int, threads_per_row: int) -> float:
    """How much of a row has left L2 before its next reading: none while the rows in flight fill half, all at full."""
    rows_in_flight = gpu.processors * gpu.preset.max_threads_per_multi_processor / threads_per_row
    return min(max(2 * rows_in_flight * row_bytes / gpu.preset.L2_cache_size - 1, 0), 1)


def layer_norm_scratch(call: OpCall, memory: Scratch) -> None:
    memory.contiguous(call["input"])
    memory.outputs()
    memory.contiguous(call["grad_out"])


def contiguous_self(call: OpCall, memory: Scratch) -> None:
    memory.contiguous(call["self"])


def log_softmax_backward_scratch(call: OpCall, memory: Scratch) -> None:
    memory.contiguous(call["grad_output"], call["output"])


def softmax_backward_scratch(call: OpCall, memory: Scratch) -> None:
    gradient = call["grad_output"]
    memory.take(gradient.copy_bytes)  # its product with the output, in the gradient's layout
    memory.take(gradient.copy_bytes * (gradient.is_dense and not gradient.is_contiguous))
    memory.contiguous(call["output"])


def safe_softmax_scratch(call: OpCall, memory: Scratch) -> None:
    """An ordinary softmax, a mask of the infinities, and then a copy with zeros in the rows that are all masked."""
    result = call.outputs[0]
    rows = result.numel // result.shape[call["dim"]] if result.shape else 1
    memory.take(result.copy_bytes, result.numel, rows, result.itemsize)
    memory.outputs()


_BY_ROWS = Cost("norm", seconds=layer_norm_time, needs_data=1)
_BATCH_NORM = Cost("norm", seconds=batch_norm_time, needs_data=1)
_SOFTMAX = Cost("softmax", seconds=softmax_time, needs_data=1)
_BATCH_NORMS = """
    native_batch_norm native_batch_norm_backward cudnn_batch_norm batch_norm_backward _batch_norm_with_update
    _batch_norm_no_update _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training
"""
_SINGLE_PASSES = """
    batch_norm_stats batch_norm_elemt batch_norm_gather_stats batch_norm_gather_stats_with_counts
    batch_norm_update_stats batch_norm_backward_reduce batch_norm_backward_elemt _weight_norm_interface
    _weight_norm_interface_backward _masked_softmax _masked_softmax_backward
"""

define(
    aten("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward"),
    replace(_BY_ROWS, scratch=layer_norm_scratch),
)
define(aten("native_group_norm native_group_norm_backward"), _BY_ROWS)
define(aten(_BATCH_NORMS), _BATCH_NORM)
define(aten("cudnn_batch_norm_backward"), replace(_BATCH_NORM, scratch=gradient_in_layout_of_input))
define(aten("_softmax _log_softmax"), replace(_SOFTMAX, scratch=contiguous_self))
define(aten("_safe_softmax"), replace(_SOFTMAX, scratch=safe_softmax_scratch))
define(aten("_softmax_backward_data"), replace(_SOFTMAX, scratch=softmax_backward_scratch))
define(aten("_log_softmax_backward_data"), replace(_SOFTMAX, scratch=log_softmax_backward_scratch))
define(aten(_SINGLE_PASSES), POINTWISE)
