"""`flash_attn.flash_attn_interface`. Libraries read these signatures to learn what is supported."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_fake.integrations.kernels.flash import attention
from torch_fake.integrations.kernels.flash.attention import Options, Unpack, separate


def _from_qkv(qkv: Tensor) -> Sequence[Tensor]:
    return qkv.unbind(-3)


def _from_kv(q: Tensor, kv: Tensor) -> Sequence[Tensor]:
    return q, *kv.unbind(-3)


def _attend(unpack: Unpack, packed: Sequence[Tensor], given: dict[str, Any], *sequences: Any) -> Any:
    """`given` has the caller's arguments. `sequences` are the offsets and longest lengths of packed sequences."""
    q, k, _ = unpack(*packed)
    work = attention.varlen_work(q, k, *sequences) if sequences else attention.padded_work(q, k)
    dropout_p = given["dropout_p"]
    options = Options(2, bool(given["causal"]), given["window_size"][0], bool(given["deterministic"]), not dropout_p)
    tables = *sequences[:2], given["alibi_slopes"], given.get("block_table")
    out, lse = attention.attend(unpack, packed, work, options, *tables)
    if not given["return_attn_probs"]:
        return out
    queries, keys = sequences[2:] or (q.shape[1], k.shape[1])
    return out, lse, attention.dropout_mask(q, work.batch, queries, keys, dropout_p)


# fmt: off
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:
    return _attend(separate, (q, k, v), locals())


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:
    return _attend(_from_kv, (q, kv), locals())


def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:
    return _attend(_from_qkv, (qkv,), locals())


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> Any:
    return _attend(separate, (q, k, v), locals(), cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:
    return _attend(_from_kv, (q, kv), locals(), cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:
    return _attend(_from_qkv, (qkv,), locals(), cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None, cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None, cache_leftpad: Tensor | None = None, block_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0, rotary_interleaved: bool = True, alibi_slopes: Tensor | None = None, num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    options = Options(2, bool(causal), window_size[0], may_split=num_splits != 1)
    out, lse = attention.attend_to_cache(q, (k_cache, v_cache), (k, v), cache_seqlens, block_table, options)
    return (out, lse) if return_softmax_lse else out
# fmt: on
