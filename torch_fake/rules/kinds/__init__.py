"""Tensors that are not plain and dense."""
