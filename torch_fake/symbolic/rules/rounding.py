"""`round(size, -1)`, which some versions of torch answer with the size itself."""

from collections.abc import Callable
from typing import Any

from torch_fake.patching import patch, ways
from torch_fake.patching.activation import this_thread


@patch("torch:SymInt", "__round__", why="torch may ignore negative digits", way=ways.value)
def _with_negative_digits(original: Callable[..., Any]) -> Callable[..., Any]:
    """Ties go to the even multiple, as for `int`."""

    def round_size(size: Any, ndigits: int | None = None) -> Any:
        if this_thread.engine is None or ndigits is None or ndigits >= 0:
            return original(size, ndigits)
        unit = 10**-ndigits
        return (size + unit // 2 - 1 + size // unit % 2) // unit * unit

    return round_size
