"""torchrun's agent."""

from typing import Any


def start_workers(agent: Any, group: Any) -> dict[int, Any]:
    """The agent makes each worker's environment and arguments, and gives their ids by local rank."""
    return agent._start_workers(group)
