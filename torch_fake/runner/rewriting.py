"""Keeps unknown numbers unknown, where Python would strip them to NaN or refuse them.

`float(loss)` and `np.mean(losses)` must return plain floats, and a branch on that NaN would silently go one way. So
the syntax tree passes each call's result through `restore`. Lines, columns and frames stay as they were.
"""

from __future__ import annotations

import ast
import gc
import re
from bisect import bisect_left
from types import CodeType
from typing import Any

from torch_fake.runner import restoring

# The code holds the helpers as a constant, so it needs no name, and works in any process that it is pickled to.
_PLACEHOLDER = "<the helpers of torch_fake>"
_COMPILED_ELSEWHERE = re.compile(r"jit|vectorize|script")  # numba and the like read bytecode
_NUMPY = ("np", "numpy")
_RANKING_METHODS = {"argmin", "argmax", "argsort", "min", "max", "any", "all", "nonzero", "astype", "tolist"}
_STRIPS_NOTHING = rb"(?!(?:ceil|floor|prod|isnan|isinf|isfinite|arange|zeros|ones|empty|dtype|[fi]info|random\.\w+)\()"
_NOT_OF_A_LITERAL = rb"\((?![\"']|[\d.]+\))"
# Each begins with plain text, which `re` finds quickly, and only then looks at what came before.
_STRIPPING = [
    re.compile(rb"float(?<![\w.]float)(?:%b|(?<=map\(float),)" % _NOT_OF_A_LITERAL),
    *(
        re.compile(rb"%b\.(?<![\w.]%b\.)%b[\w.]+%b" % (name, name, _STRIPS_NOTHING, _NOT_OF_A_LITERAL))
        for name in (b"math", b"np", b"numpy", b"statistics")
    ),
]
_IMPORTED_BY_NAME = re.compile(rb"from (?:math|numpy|statistics) import (\([^)]*\)|.*)")


class _Helpers:
    restore, operand = staticmethod(restoring.restore), staticmethod(restoring.operand)
    for_numpy, percent = staticmethod(restoring.for_numpy), staticmethod(restoring.percent)
    tolerant = staticmethod(restoring.tolerant)


def stripping_lines(source: bytes) -> list[int]:
    """Where a library calls something that may strip an unknown number. Text is far quicker to search than a tree."""
    if b"numba" in source:
        return []
    names = re.findall(rb"\w+", b" ".join(_IMPORTED_BY_NAME.findall(source)))
    patterns = [*_STRIPPING, re.compile(rb"\b(?:%b)\(" % b"|".join(names))] if names else _STRIPPING
    lines, line, position = [], 1, 0
    for start in sorted(match.start() for pattern in patterns for match in pattern.finditer(source)):
        line, position = line + source.count(b"\n", position, start), start
        lines.append(line)
    return lines


def rewritten(source: bytes, path: str, lines: list[int] | None = None) -> CodeType:
    """The code of a whole file of the user's, or of a library with only the functions at `lines` rewritten."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()  # a tree has so many objects that making it would have all of the program's searched for cycles
        return _rewritten(source, path, lines)
    finally:
        if was_enabled:
            gc.enable()


def _rewritten(source: bytes, path: str, lines: list[int] | None) -> CodeType:
    tree: Any = compile(source, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    try:
        if lines is None:
            _Rewriter(is_users=True).visit(tree)
        else:
            _rewrite_functions(tree, lines)
        return _with_helpers(compile(tree, path, "exec", dont_inherit=True))
    except RecursionError:  # generated code, nested too deeply for a visitor
        return compile(source, path, "exec", dont_inherit=True)


def _rewrite_functions(parent: ast.AST, lines: list[int]) -> None:
    for node in ast.iter_child_nodes(parent):
        if not isinstance(node, (ast.stmt, ast.ExceptHandler)):
            continue
        if bisect_left(lines, node.lineno) == bisect_left(lines, (node.end_lineno or node.lineno) + 1):
            continue
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            _Rewriter(is_users=False).visit(node)
        else:
            _rewrite_functions(node, lines)


def _with_helpers(constant: Any) -> Any:
    if isinstance(constant, CodeType):
        return constant.replace(co_consts=tuple(map(_with_helpers, constant.co_consts)))
    return _Helpers if type(constant) is str and constant == _PLACEHOLDER else constant


def _through(helper: str, *nodes: ast.expr, at: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.copy_location(ast.Constant(_PLACEHOLDER), at), helper, ast.Load())
    return ast.copy_location(ast.Call(ast.copy_location(function, at), list(nodes), []), at)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, *, is_users: bool) -> None:
        self.is_users = is_users

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        callee = node.func
        name = callee.attr if isinstance(callee, ast.Attribute) else getattr(callee, "id", "")
        if isinstance(callee, ast.Attribute) and getattr(callee.value, "id", None) in _NUMPY:
            node.args = [
                each if isinstance(each, ast.Starred) else _through("for_numpy", each, at=each) for each in node.args
            ]
        elif isinstance(callee, ast.Attribute) and name in _RANKING_METHODS:
            callee.value = _through("operand", callee.value, at=callee.value)
        elif name in restoring.TOLERANT_NAMES:
            node.func = _through("tolerant", callee, at=callee)
        return _through("restore", node, at=node)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if not any(isinstance(op, (ast.Is, ast.IsNot, ast.In, ast.NotIn)) for op in node.ops):
            node.left, *node.comparators = (
                each if isinstance(each, ast.Constant) else _through("operand", each, at=each)
                for each in (node.left, *node.comparators)
            )
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        is_template = isinstance(node.op, ast.Mod) and isinstance(getattr(node.left, "value", None), str)
        return _through("percent", node.left, node.right, at=node) if is_template else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if not any(_COMPILED_ELSEWHERE.search(ast.unparse(each)) for each in node.decorator_list):
            node.body = [self.visit(statement) for statement in node.body]
        return node

    visit_AsyncFunctionDef = visit_FunctionDef  # type: ignore[assignment]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """Annotations may be kept as text, so they stay as written."""
        node.value = node.value and self.visit(node.value)
        return node
