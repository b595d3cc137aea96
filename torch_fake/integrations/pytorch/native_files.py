"""The files that torch opens from C++, under the Python overlay."""

from __future__ import annotations

from typing import Any

from torch_fake.sandbox.overlay.native import reads, redirect_path, writes
from torch_fake.sandbox.overlay.redirection import to_read, to_write


def _maps(path: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    return to_write(path, keep=True) if (args[0] if args else kwargs.get("shared")) else to_read(path)


redirect_path("torch._C:PyTorchFileWriter", "__init__", 1, "", writes)
redirect_path("torch._C:PyTorchFileReader", "__init__", 1, "", reads)
redirect_path("torch._C:ScriptModule", "save", 1, "filename", writes)
redirect_path("torch._C:ScriptFunction", "save", 1, "filename", writes)
redirect_path("torch._C", "import_ir_module", 1, "", reads)
redirect_path("torch._C:_autograd._ProfilerResult", "save", 1, "", writes)
redirect_path("torch:UntypedStorage", "from_file", 0, "filename", _maps)
redirect_path("torch", "from_file", 0, "filename", _maps)
