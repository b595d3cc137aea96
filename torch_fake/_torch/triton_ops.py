"""Operators made by `torch.library.triton_op`, whose fake kernel is the function that launches their kernels."""

from __future__ import annotations

from contextlib import AbstractContextManager

from torch._library import triton


def is_triton_op(name: str) -> bool:
    """`name` is as in "mylib::scale"."""
    return name in triton.triton_ops_to_kernels


def launching_directly() -> AbstractContextManager[None]:
    """`wrap_triton` gives the kernel itself, as in eager."""
    return triton.set_wrap_triton_enabled(False)
