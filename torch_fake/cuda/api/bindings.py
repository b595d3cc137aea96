"""Declares the functions of torch's C extension that the virtual GPU answers."""

from collections.abc import Callable

from torch_fake._torch.cuda import is_lacking
from torch_fake.patching import patch, ways
from torch_fake.patching.registry import Function


def binding(*names: str, why: str = "it would call the CUDA driver") -> Callable[[Function], Function]:
    """Patch these functions of `torch._C`. Each must exist unless this build is known to lack it."""

    def declare(function: Function) -> Function:
        for name in names:
            patch("torch._C", name, why=why, way=ways.answer, if_absent="add" if is_lacking(name) else "report")(
                function
            )
        return function

    return declare
