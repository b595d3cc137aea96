"""torch's own sympy functions, which its formulas for sizes use. Importing this loads sympy."""

from torch.utils._sympy.functions import CleanDiv, FloorDiv, Max, Min, Mod, PythonMod

__all__ = ["CleanDiv", "FloorDiv", "Max", "Min", "Mod", "PythonMod"]
