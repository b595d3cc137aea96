"""What stores or translates a function's bytecode gets it as the program wrote it, without the runner's helpers."""

from __future__ import annotations

import marshal
import tokenize
from types import CodeType, ModuleType
from typing import Any

from torch_fake.engine.arguments import map_instances
from torch_fake.engine.patches import replaces, when_imported
from torch_fake.runner.rewriting.library_code import nested_code
from torch_fake.runner.rewriting.restoring import Helpers


def as_written(code: CodeType) -> CodeType:
    if not any(constant is Helpers for each in nested_code(code) for constant in each.co_consts):
        return code
    try:
        with tokenize.open(code.co_filename) as file:
            module = compile(file.read(), code.co_filename, "exec", dont_inherit=True)
    except (OSError, SyntaxError):
        return code
    twins = [each for each in nested_code(module) if _place(each) == _place(code)]
    return twins[0] if len(twins) == 1 else code


def _place(code: CodeType) -> tuple[Any, ...]:
    """Columns tell the lambdas of one line apart."""
    columns = [at[2] for at in getattr(code, "co_positions", tuple)() if at[2]] if code.co_name == "<lambda>" else []
    return code.co_name, code.co_firstlineno, code.co_varnames, code.co_freevars, min(columns, default=0)


@replaces(marshal, "dump", "dumps")
def _marshal(original: Any, value: Any, /, *args: Any, **options: Any) -> Any:
    """marshal takes no class as a constant."""
    try:
        return original(value, *args, **options)
    except ValueError:
        return original(map_instances(CodeType, as_written, value), *args, **options)


@when_imported("numba.core.bytecode")
def _adapt_numba(module: ModuleType) -> None:
    @replaces(module, "get_code_object")
    def get_code_object(original: Any, function: Any) -> Any:
        """numba compiles bytecode, and knows nothing of the helpers."""
        code = original(function)
        return code and as_written(code)
