"""Importing this registers all that the virtual GPU changes in torch while a mode is in use."""

import importlib

_MODULES = (
    "autocast", "backward", "carrier", "constructors", "data_parallel", "generators", "graphs", "indexing",
    "legacy_types", "libraries", "overrides.registry", "runtime", "streams",
)  # fmt: skip

for _name in _MODULES:
    importlib.import_module(f"torch_fake.cuda.{_name}")
