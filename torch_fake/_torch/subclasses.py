"""Private names for subclasses of `Tensor`."""

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_traceable_wrapper_subclass

DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
is_torch_function_enabled = torch._C._is_torch_function_enabled
NESTED_TENSOR_MODULE = "torch.nested._internal.nested_tensor"
