"""The allocator's size rules, and the settings of PYTORCH_CUDA_ALLOC_CONF that change them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

MIB = 2**20
MIN_BLOCK = 512
MAX_SMALL_BLOCK = MIB
SMALL_SEGMENT = 2 * MIB
MIN_OWN_SEGMENT = 10 * MIB
SEGMENT_ROUNDING = 2 * MIB
NO_LIMIT = 2**64 - 1

_INTERVALS = 16  # roundup_power2_divisions has a value for each power of two from 1 MiB to 64 GiB
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_SETTING = re.compile(r"(\w+):(\[[^\]]*\]|[^,:\[\]]+)(?:,|$)")
# Valid for torch, but about host memory, locking, CUDA graphs or address space.
_WITHOUT_EFFECT = re.compile(
    r"pinned_\w+|release_lock_on_\w+|graph_capture_record_stream_reuse|throw_on_cudamalloc_oom"
    r"|expandable_segments_\w+"
)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class AllocatorConfig:
    """Settings in bytes. The defaults are torch's."""

    expandable_segments: bool = False
    large_segment_size: int = 20 * MIB
    max_split_size: int = NO_LIMIT
    max_non_split_rounding: int = 20 * MIB
    roundup_power2_divisions: tuple[int, ...] = ()
    garbage_collection_threshold: float = 0.0
    per_process_memory_fraction: float = 1.0
    backend: str = "native"  # "cudaMallocAsync" is accepted, and modelled as "native"
    text: str = ""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> AllocatorConfig:
        """The settings that torch would read: only the first variable that is set counts."""
        return cls().updated(next((environment[name] for name in _VARIABLES if name in environment), ""))

    def updated(self, text: str) -> AllocatorConfig:
        """Apply a string such as "expandable_segments:True,max_split_size_mb:128". Raises ValueError if torch would.

        As in `torch._C._accelerator_setAllocatorSettings`, the split size, the roundings and the garbage collection
        threshold go back to their defaults unless `text` names them, and the others stay.
        """
        changes = dict(_parse_setting(key, value) for key, value in _split_settings(text))
        segment = changes.get("large_segment_size", self.large_segment_size)
        for name in ("max_split_size", "max_non_split_rounding"):
            if changes.get(name, segment) < segment:
                raise ValueError(f"allocator setting {name}_mb is too small in {text!r}: use {segment // MIB} or more")
        defaults = {
            "max_split_size": NO_LIMIT,
            "max_non_split_rounding": segment,
            "roundup_power2_divisions": (),
            "garbage_collection_threshold": 0.0,
        }
        return replace(self, text=text, **{**defaults, **changes})

    def block_size(self, nbytes: int) -> int:
        """The size that a request is rounded up to."""
        if self.roundup_power2_divisions:
            interval = min(max(nbytes.bit_length() - MIB.bit_length(), 0), _INTERVALS - 1)
            divisions = self.roundup_power2_divisions[interval]
            if divisions > 1 and nbytes > MIN_BLOCK * divisions:
                return round_up(nbytes, (1 << nbytes.bit_length() - 1) // divisions)
        return round_up(nbytes, MIN_BLOCK)

    def segment_size(self, block_size: int) -> int:
        """The size to cudaMalloc when no cached block fits."""
        if block_size <= MAX_SMALL_BLOCK:
            return SMALL_SEGMENT
        if block_size < MIN_OWN_SEGMENT:
            return self.large_segment_size
        return round_up(block_size, SEGMENT_ROUNDING)


def _split_settings(text: str) -> list[tuple[str, str]]:
    compact = "".join(text.split())
    if _SETTING.sub("", compact):
        raise ValueError(f"cannot read the allocator settings {text!r}: write them as key:value,key:value")
    return [(key, value) for key, value in _SETTING.findall(compact) if not _WITHOUT_EFFECT.fullmatch(key)]


def _parse_setting(key: str, value: str) -> tuple[str, Any]:
    if key not in _PARSERS:
        raise ValueError(f"unrecognized allocator setting {key!r}. These change GPU memory: {', '.join(_PARSERS)}.")
    parse, expected = _PARSERS[key]
    try:
        return key.removesuffix("_mb"), parse(value)
    except (ValueError, OverflowError):
        raise ValueError(f"allocator setting {key} must be {expected}, not {value!r}") from None


def _checked(convert: Callable[[str], Any], is_valid: Callable[[Any], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value = convert(text)
        if not is_valid(value):
            raise ValueError(text)
        return value

    return parse


def _mebibytes(text: str) -> int:
    return int(float(text)) * MIB


_power_of_two = _checked(int, lambda number: number > 0 and number.bit_count() == 1)


def _divisions(text: str) -> tuple[int, ...]:
    """Read "4" or "[256:1,512:2,>:8]", whose keys are sizes in MiB."""
    if not text.startswith("["):
        return (_power_of_two(text),) * _INTERVALS
    table = [0] * _INTERVALS
    last = None
    for entry in filter(None, text[1:-1].split(",")):
        boundary, count = entry.split(":")
        divisions = 0 if count == "0" else _power_of_two(count)
        if boundary == ">":
            intervals = range((last or 0) + 1, _INTERVALS)
        else:
            index = min(_power_of_two(boundary).bit_length() - 1, _INTERVALS - 1)
            intervals, last = range(0 if last is None else index, index + 1), index
        table[intervals.start : intervals.stop] = [divisions] * len(intervals)
    return tuple(table)


_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "expandable_segments": (lambda text: bool(("False", "True").index(text)), "True or False"),
    "large_segment_size_mb": (_checked(_mebibytes, lambda size: size > MIN_OWN_SEGMENT), "a number above 10"),
    "max_split_size_mb": (_mebibytes, "a number"),
    "max_non_split_rounding_mb": (_mebibytes, "a number"),
    "roundup_power2_divisions": (_divisions, "a power of 2, or a list of them such as [256:1,512:2,>:4]"),
    "garbage_collection_threshold": (_checked(float, lambda share: 0 < share < 1), "above 0 and below 1"),
    "per_process_memory_fraction": (_checked(float, lambda share: 0 <= share <= 1), "from 0 to 1"),
    "backend": (_checked(str, lambda name: name in ("native", "cudaMallocAsync")), "native or cudaMallocAsync"),
}
