"""Kernels that bypass the dispatcher. Each becomes an operator, so that memory, time and the sanitizer see it."""
