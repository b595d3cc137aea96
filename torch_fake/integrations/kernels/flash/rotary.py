"""flash-attn's rotary embedding: one pass over its input, which it does not keep for the backward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_fake.integrations.kernels.flash.attention import write_from


def _rotated(x: Tensor, inplace: bool) -> Tensor:
    out = x if inplace else torch.empty_like(x)
    write_from(x, out)
    return out


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, inplace: bool) -> Tensor:
        ctx.inplace = inplace
        return _rotated(x, inplace)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _rotated(gradient, ctx.inplace), None


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False,
    seqlen_offsets: int | Tensor = 0, cu_seqlens: Tensor | None = None, max_seqlen: int | None = None,
) -> Tensor:  # fmt: skip
    return _Rotation.apply(x, inplace)


apply_rotary_emb_func = apply_rotary_emb
