"""torch's registry of compiler backends, and Inductor's settings. Both are slow to import, and so load on first use."""

from typing import Any

import torch


def registered_backend(name: str) -> Any:
    from torch._dynamo.backends.registry import lookup_backend

    return lookup_backend(name)


def inductor_settings(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """Raises torch's own error for a mode or an option that it does not know."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def inductor_configured(settings: dict[str, Any]) -> Any:
    from torch._inductor import config

    return config.patch(settings)
