"""TorchScript knows torch's functions and classes by identity, and so does not know their proxies."""

from collections.abc import Callable
from typing import Any

import torch

from torch_fake.patching import patch
from torch_fake.patching.proxies import original_of


@patch("torch.jit._builtins", "_find_builtin", why="TorchScript looks built-ins up by identity")
def _find_builtin(original: Callable[..., Any], function: Any) -> Any:
    return original(original_of(function))


@patch("torch.jit.annotations", "try_ann_to_type", why="TorchScript compares annotations by identity")
def _to_type(original: Callable[..., Any], annotation: Any, *args: Any, **kwargs: Any) -> Any:
    classes = (torch.device, torch.Generator, torch.Stream)
    return original(next((each for each in classes if each == annotation), annotation), *args, **kwargs)
