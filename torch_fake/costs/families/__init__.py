"""The cost records, a file per family of operators. Every file here is loaded.

Scratch rules follow the CUDA kernels' source. Time rules take their constants from `speeds.Constants`.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
