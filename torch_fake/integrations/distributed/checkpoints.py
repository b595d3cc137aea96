"""torch.distributed.checkpoint. This rank plans alone, and saves and loads its own shards."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from types import ModuleType
from typing import Any

from torch_fake.engine.patches import replace_everywhere, replaces, when_imported
from torch_fake.integrations.checkpoints.torch_save import require_replaceable


@when_imported("torch.distributed.checkpoint.utils")
def _plan_alone(module: ModuleType) -> None:
    @replaces(module._DistWrapper, "__init__")
    def initialise(original: Callable[..., None], wrapper: Any, group: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, group, False, 0)


@when_imported("torch.distributed.checkpoint.default_planner")
def _accept_one_ranks_shards(module: ModuleType) -> None:
    @replaces(module, "_validate_global_plan")
    def validate(original: Callable[..., Any], plans: Any, metadata: Any) -> Any:
        """The verdict on a plan with nothing in it, since the shards of the other ranks are missing."""
        return original([], type(metadata)({}))


@when_imported("torch.distributed.checkpoint.filesystem")
def _guard_real_checkpoints(module: ModuleType) -> None:
    @replaces(module._FileSystemWriter, "prepare_local_plan")
    def prepare_local_plan(original: Callable[..., Any], writer: Any, plan: Any) -> Any:
        for path in Path(writer.path).glob("*.distcp"):
            require_replaceable(path)
        return original(writer, plan)


@when_imported("torch.distributed.checkpoint")
def _save_at_once(package: ModuleType) -> None:
    """`async_save` would copy every storage to the host and write on a thread outside the mode. There is no data."""
    saver = package.state_dict_saver

    def async_save(original: Any, state_dict: Any, *, async_stager: Any = None, **options: Any) -> Any:
        options.pop("async_checkpointer_type", None)
        done: Future[Any] = Future()
        done.set_result(saver.save(state_dict, **options))
        stages_later = getattr(getattr(async_stager, "_config", None), "use_async_staging", False)
        return saver.AsyncSaveResponse(staging_completion=done, upload_completion=done) if stages_later else done

    replace_everywhere(package, {"async_save": async_save})
