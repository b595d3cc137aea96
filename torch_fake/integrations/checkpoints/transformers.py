"""`from_pretrained` and `save_pretrained` in a mode."""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor

from torch_fake.engine.diagnostics.frames import user_frame
from torch_fake.engine.operators import handler
from torch_fake.engine.patches import replaces, when_imported
from torch_fake.engine.queries import is_fake
from torch_fake.engine.unknown_numbers import current_assumptions
from torch_fake.integrations.checkpoints.torch_save import require_replaceable


@when_imported("transformers.core_model_loading")
def _load_on_this_thread(module: ModuleType) -> None:
    """The loader's own threads are outside the mode, and would make the order of allocations a matter of chance."""

    def without_pool(original: Callable[..., Any], thread_pool: Any, *args: Any, **kwargs: Any) -> Any:
        return original(None, *args, **kwargs)

    replaces(module, *[name for name in vars(module) if name.startswith("spawn_")])(without_pool)


@when_imported("transformers.modeling_utils")
def _guard_real_models(module: ModuleType) -> None:
    """`save_pretrained` rewrites the configuration and deletes old shards before it saves any tensor."""

    @replaces(module.PreTrainedModel, "save_pretrained")
    def save_pretrained(
        original: Callable[..., Any], model: Any, save_directory: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if any(map(is_fake, model.parameters())):
            for pattern in "model*.safetensors", "pytorch_model*.bin":
                for path in Path(save_directory).glob(pattern):
                    require_replaceable(path)
        return original(model, save_directory, *args, **kwargs)


@when_imported("transformers.modeling_utils")
def _keep_plain_layers(module: ModuleType) -> None:
    """On a GPU, `from_pretrained` would download compiled kernels, which need real memory."""

    def without_kernels(original: Callable[..., Any], model: Any, use_kernels: Any, *args: Any, **kwargs: Any) -> Any:
        if use_kernels and any(parameter.is_cuda for parameter in model.parameters()):
            current_assumptions().note("layers run as plain PyTorch, not as kernels from the Hugging Face hub")
        return original(model, False, *args, **kwargs)

    if hasattr(module.PreTrainedModel, "set_use_kernels"):
        replaces(module.PreTrainedModel, "set_use_kernels")(without_kernels)


@when_imported("transformers.modeling_utils")
def _tie_as_configured(module: ModuleType) -> None:
    """Where a checkpoint has both of two tied weights, they are tied only if their numbers are equal."""

    def are_equal(caller: Any, source: Tensor, target: Tensor) -> bool:
        if source.data_ptr() != target.data_ptr() or not source.data_ptr():
            current_assumptions().note("weights that the configuration ties are equal in the checkpoint")
        return source.shape == target.shape

    if hasattr(module, "_tied_params_are_equal"):
        replaces(module, "_tied_params_are_equal")(are_equal)
    else:  # older versions, such as those for Python 3.10, call `torch.equal` themselves
        code = inspect.unwrap(module.PreTrainedModel.tie_weights).__code__
        handler("aten.equal", when=lambda *_: user_frame().f_code is code, reason="reads a value", observed=False)(
            are_equal
        )
