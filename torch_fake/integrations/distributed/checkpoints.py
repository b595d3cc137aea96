"""torch.distributed.checkpoint. This rank plans alone, and saves and loads its own shards."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from torch_fake.integrations.checkpoints.torch_save import require_replaceable
from torch_fake.patching import patch, ways

_PACKAGE = "torch.distributed.checkpoint"


@patch(f"{_PACKAGE}.utils:_DistWrapper", "__init__", why="no other rank sends its plan")
def _plan_alone(original: Callable[..., None], wrapper: Any, group: Any, *args: Any, **kwargs: Any) -> None:
    original(wrapper, group, False, 0)


@patch(f"{_PACKAGE}.default_planner", "_validate_global_plan", why="the shards of the other ranks are missing")
def _validate_empty_plan(original: Callable[..., Any], plans: Any, metadata: Any) -> Any:
    return original([], type(metadata)({}))


@patch(f"{_PACKAGE}.filesystem:_FileSystemWriter", "prepare_local_plan", why="fakes must not replace a real checkpoint")
def _guard_real_checkpoints(original: Callable[..., Any], writer: Any, plan: Any) -> Any:
    for path in Path(writer.path).glob("*.distcp"):
        require_replaceable(path)
    return original(writer, plan)


@patch(_PACKAGE, "async_save", way=ways.everywhere, why="it would copy storages, and write them outside the mode")
def _save_at_once(original: Any, state_dict: Any, *, async_stager: Any = None, **options: Any) -> Any:
    from torch.distributed.checkpoint import state_dict_saver as saver

    options.pop("async_checkpointer_type", None)
    done: Future[Any] = Future()
    done.set_result(saver.save(state_dict, **options))
    stages_later = getattr(getattr(async_stager, "_config", None), "use_async_staging", False)
    return saver.AsyncSaveResponse(staging_completion=done, upload_completion=done) if stages_later else done
