"""Switches a mode to symbolic shape inference when it gets a shape environment."""

import torch_fake.symbolic.rules.composites  # noqa: F401
from torch_fake.engine.dispatch import Engine
from torch_fake.symbolic.environment import symbols_of
from torch_fake.symbolic.inference.misses import infer_with_symbols
from torch_fake.symbolic.rules.element_rules import ElementTracker


def install(engine: Engine) -> None:
    symbols_of(engine.shape_env)
    if engine.infer is not infer_with_symbols:
        engine.infer = infer_with_symbols
        engine.add_observer(ElementTracker())
