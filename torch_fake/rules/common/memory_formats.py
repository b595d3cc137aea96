"""Channels-last or not: the questions that kernels ask of their inputs' strides."""

import torch
from torch import Tensor

from torch_fake._torch.inference import is_contiguous_for_memory_format_or_false
from torch_fake.engine.inference.outcomes import Call
from torch_fake.rules.common.layouts import like
from torch_fake.rules.common.toolkit import empty, require, surely

CONTIGUOUS = torch.contiguous_format
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def channels_last(rank: int) -> torch.memory_format:
    return _CHANNELS_LAST.get(rank, CONTIGUOUS)


def suggested_format(tensor: Tensor) -> torch.memory_format:
    """As `Tensor::suggest_memory_format`: channels-last if the strides rise in that order, with gaps or without."""
    shape, stride = tensor.shape, tensor.stride()
    if len(shape) not in _CHANNELS_LAST or surely(stride[1] == 0):
        return CONTIGUOUS
    least = 0
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if not surely(stride[dim] >= least) or surely(shape[dim] == 0) or (dim == 0 and surely(least == stride[1])):
            return CONTIGUOUS
        least = stride[dim] * shape[dim]
    return _CHANNELS_LAST[len(shape)]


def is_packed(tensor: Tensor, memory_format: torch.memory_format = CONTIGUOUS) -> bool:
    if tensor._has_symbolic_sizes_strides:
        return is_contiguous_for_memory_format_or_false(tensor, memory_format=memory_format)
    return tensor.is_contiguous(memory_format=memory_format)


def packed_format(tensor: Tensor) -> torch.memory_format | None:
    """The format in which the tensor has no gaps, if there is one."""
    return next((each for each in (CONTIGUOUS, channels_last(tensor.dim())) if is_packed(tensor, each)), None)


def packed(tensor: Tensor, memory_format: torch.memory_format = CONTIGUOUS) -> Tensor:
    """As `Tensor.contiguous`, which leaves the strides of dimensions of size 1 as they are."""
    return tensor if is_packed(tensor, memory_format) else empty(tensor.shape, tensor.dtype, memory_format)


def preserved(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.empty_like`, whose own meta kernel is slow."""
    return torch.empty_like(tensor, dtype=dtype) if tensor._has_symbolic_sizes_strides else like(tensor, dtype)


def image_dims(call: Call) -> int:
    """The 2 in `max_pool2d`."""
    return next(int(letter) for letter in call.op.name if letter.isdigit())


def require_image(input: Tensor, dims: int, is_batch_first: bool = False) -> None:
    """An optional batch, then channels and `dims` sizes that are not zero. Some kernels let any first size be 0."""

    def message() -> str:
        return f"Expected {dims + 1}D or {dims + 2}D input, empty in the batch at most, but got: {list(input.shape)}"

    require(input.dim() in (dims + 1, dims + 2), message)
    for size in input.shape[1 if is_batch_first else -dims - 1 :]:
        require(size != 0, message)


def image_format(input: Tensor, dims: int) -> torch.memory_format:
    """Only a batch can be channels-last."""
    return suggested_format(input) if input.dim() == dims + 2 else CONTIGUOUS


def require_contiguous_suggestion(input: Tensor) -> None:
    """CPU kernels for one kind of channels-last refuse the other, and this input has the other's dimensions."""
    if suggested_format(input) != CONTIGUOUS:
        raise RuntimeError(f"Unsupported memory format {suggested_format(input)}. Make the input contiguous.")
