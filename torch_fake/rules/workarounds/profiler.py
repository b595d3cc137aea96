"""The profiler's range markers take no tensors, and run for real."""

from typing import Any

from torch_fake.engine.inference.outcomes import Call
from torch_fake.engine.operators import handler


@handler(lambda op: op.func.namespace == "profiler", reason="profiler marker", observed=False)
def mark(call: Call, *args: Any, **kwargs: Any) -> Any:
    return call.func(*args, **kwargs)
