"""Kernels that visit each element once: arithmetic, factories and random numbers."""

from __future__ import annotations

from dataclasses import replace

from torch_fake.costs.calls import OpCall, TensorSpec
from torch_fake.costs.records import Cost, aten, define
from torch_fake.costs.scratch import Scratch
from torch_fake.costs.speeds import Speeds


def pointwise_time(call: OpCall, gpu: Speeds) -> float:
    """Dense operands of one layout take a vectorized kernel. The others pay for index arithmetic on each element."""
    output, constants = call.outputs[0], gpu.constants
    operands = [spec for spec in call.inputs if spec.place == "gpu"]
    nbytes = sum(spec.nbytes for spec in operands) + call.bytes_written
    if output.is_dense and all(_same_layout(spec, output) for spec in operands) and not _casts_slowly(call):
        computed = gpu.cycle_time(output.numel * constants.vectorized_cycles)
        return gpu.launch + max(computed, gpu.memory_time(nbytes))
    crosses = any(_runs_across(spec, output) for spec in operands)
    return unvectorized_time(
        gpu, output.numel * (constants.transposed_cycles if crosses else constants.strided_cycles), nbytes
    )


def unvectorized_time(gpu: Speeds, cycles: float, nbytes: int) -> float:
    latency = gpu.launch + gpu.constants.unvectorized_latency_us * 1e-6
    return latency + max(gpu.cycle_time(cycles), gpu.memory_time(nbytes))


def _casts_slowly(call: OpCall) -> bool:
    """Casts go element by element, except those that narrow a float."""
    if call.name not in ("copy_", "_to_copy") or not call.inputs:
        return False
    source, target = call.inputs[-1].dtype, call.outputs[0].dtype
    narrows = source.is_floating_point and target.is_floating_point and source.itemsize > target.itemsize
    return source != target and not narrows


def _spread(spec: TensorSpec) -> list[tuple[int, int]]:
    """The stride and size of each dimension that has more than one element."""
    return [(stride, size) for size, stride in zip(spec.shape, spec.steps, strict=True) if size > 1]


def _same_layout(spec: TensorSpec, output: TensorSpec) -> bool:
    return _spread(spec) == _spread(output)


def _runs_across(spec: TensorSpec, output: TensorSpec) -> bool:
    """Whether neighbouring threads read `spec` at addresses that are far apart."""
    dims = [dim for dim in range(-len(output.shape), 0) if output.shape[dim] > 1]
    fastest = min(dims, key=lambda dim: output.steps[dim], default=None)
    return fastest is not None and -fastest <= len(spec.shape) and spec.shape[fastest] > 1 and spec.steps[fastest] > 1


def only_written(call: OpCall) -> int:
    """A factory: any tensor that it takes gives only the shape."""
    return call.bytes_written


def where_scratch(call: OpCall, memory: Scratch) -> None:
    result = call.outputs[0]
    for choice in (call["self"], call["other"]):
        if isinstance(choice, TensorSpec) and (choice.dtype is not result.dtype or not choice.is_on_gpu):
            memory.take(choice.numel * result.itemsize)
    memory.outputs()


POINTWISE = Cost("pointwise", seconds=pointwise_time)

# One pass each, though torch does not tag them as pointwise.
_ARITHMETIC = """
    masked_fill xlogy zero glu glu_backward glu_jvp glu_backward_jvp log_sigmoid_forward log_sigmoid_backward
    _prelu_kernel _prelu_kernel_backward rrelu_with_noise rrelu_with_noise_backward rrelu_with_noise_functional
    native_dropout _fused_dropout _masked_scale addr linalg_cross _amp_update_scale _dirichlet_grad _standard_gamma_grad
    quantize_per_tensor quantize_per_channel dequantize int_repr fake_quantize_per_tensor_affine_cachemask
    fake_quantize_per_channel_affine_cachemask _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
    _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_tensor_affine_backward
    _fake_quantize_learnable_per_channel_affine _fake_quantize_learnable_per_channel_affine_backward
    _fused_moving_avg_obs_fq_helper _transform_bias_rescale_qkv
"""
_FACTORIES = """
    zeros ones full scalar_tensor arange range linspace logspace eye tril_indices triu_indices fft_fftfreq fft_rfftfreq
    hann_window hamming_window blackman_window bartlett_window kaiser_window _new_zeros_with_same_feature_meta
    affine_grid_generator cudnn_affine_grid_generator cudnn_affine_grid_generator_backward
"""
_RANDOM = """
    rand randn randint random uniform normal normal_functional bernoulli exponential geometric cauchy log_normal poisson
    binomial _standard_gamma _sample_dirichlet
"""

define(lambda op: op.is_pointwise, POINTWISE)
define(aten(_ARITHMETIC + _FACTORIES + _RANDOM), POINTWISE)
define(aten("where"), replace(POINTWISE, scratch=where_scratch))
define(
    aten("fill zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full"),
    Cost("pointwise", bytes=only_written),
)
