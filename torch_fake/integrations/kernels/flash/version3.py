"""`flash_attn_interface`, of FlashAttention-3. Libraries read these signatures to learn what is supported."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_fake.integrations.kernels.flash import attention
from torch_fake.integrations.kernels.flash.attention import Options, Unpack, Work, separate


def _attend(unpack: Unpack, packed: Sequence[Tensor], work: Work, given: dict[str, Any]) -> Any:
    """`given` has the caller's arguments."""
    options = Options(3, bool(given["causal"]), given["window_size"][0], bool(given["deterministic"]))
    tables = map(given.get, ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "qv"))
    out, lse = attention.attend(unpack, packed, work, options, *tables)
    return (out, lse) if given["return_attn_probs"] else out


# fmt: off
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor,
    softmax_scale: float | None = None, causal: bool = False, qv: Any = None, q_descale: Any = None,
    k_descale: Any = None, v_descale: Any = None, window_size: Sequence[int] = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None, deterministic: bool = False,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:
    return _attend(separate, (q, k, v), attention.padded_work(q, k), locals())


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, qv: Any = None, q_descale: Any = None,
    k_descale: Any = None, v_descale: Any = None, window_size: Sequence[int] = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None, deterministic: bool = False,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:
    work = attention.varlen_work(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _attend(separate, (q, k, v), work, locals())


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False, q_descale: Any = None, k_descale: Any = None,
    v_descale: Any = None, window_size: Sequence[int] = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0,
    deterministic: bool = False, num_heads_q: int = 0, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:
    def unpack(packed: Tensor) -> Sequence[Tensor]:
        if packed.dim() == 5:
            return packed.unbind(-3)
        key_heads = (packed.shape[-2] - num_heads_q) // 2
        return packed.split([num_heads_q, key_heads, key_heads], -2)

    return _attend(unpack, (qkv,), attention.padded_work(*unpack(qkv)[:2]), locals())


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None, qv: Any = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None, cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None, cache_leftpad: Tensor | None = None, page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k_new: Tensor | None = None, max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None, q_descale: Any = None, k_descale: Any = None, v_descale: Any = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, rotary_interleaved: bool = True, scheduler_metadata: Any = None,
    num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0, return_softmax_lse: bool = False,
) -> Any:
    options, caches = Options(3, bool(causal), window_size[0], may_split=num_splits != 1), (k_cache, v_cache)
    out, lse = attention.attend_to_cache(q, caches, (k, v), cache_seqlens, page_table, options, cu_seqlens_q)
    return (out, lse) if return_softmax_lse else out
# fmt: on
