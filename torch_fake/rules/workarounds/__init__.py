"""Workarounds for torch's special cases for tensor subclasses, tensors with no memory and symbolic sizes."""
