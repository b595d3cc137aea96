"""Tensors that are not plain and dense."""

from torch_fake.rules.kinds import quantized, sparse_creation, sparse_ops, sparse_products, wrappers

__all__ = ["quantized", "sparse_creation", "sparse_ops", "sparse_products", "wrappers"]
