"""Symbolic sizes as Python source. Importing this loads sympy."""

from torch.utils._sympy.printers import PythonPrinter as PythonPrinter
