"""The parts of `torch.save` and `torch.load` that have no public name."""

from typing import Any

import torch
import torch._weights_only_unpickler
import torch.serialization

internals: Any = torch.serialization
restricted_unpickler: Any = torch._weights_only_unpickler


def typed_storage(storage: Any, dtype: torch.dtype) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def make_unpickler(pickle_module: Any, file: Any, options: dict[str, Any], load_storage: Any) -> Any:
    """Checkpoints name a storage's dtype by a class such as `torch.FloatStorage`, which warns when it is used."""

    class Unpickler(pickle_module.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module in ("torch", "torch.cuda") and name in torch.storage._storage_type_to_dtype_map():
                return internals.StorageType(name)
            return super().find_class("torch._tensor" if module == "torch.tensor" else module, name)

    unpickler = Unpickler(file, **options)
    unpickler.persistent_load = load_storage
    return unpickler


def forget_sparse_tensors_to_validate() -> None:
    """torch lists the sparse tensors that it rebuilds, to check their indices afterwards. Where varies by version."""
    getattr(torch._utils, "_sparse_tensors_to_validate", []).clear()
    getattr(internals._serialization_tls, "sparse_tensors_to_validate", []).clear()


def tensors_of_script_module(module: Any) -> list[torch.Tensor]:
    return list(torch.jit._recursive.wrap_cpp_module(module).state_dict().values())
