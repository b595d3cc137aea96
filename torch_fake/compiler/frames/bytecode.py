"""A code object as steps, each with the depth of the value stack before it and the steps that may follow."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_NEVER_FALL_THROUGH = {
    "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE",
    "JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT",
}  # fmt: skip
# Some versions run these without telling the trace function. None of them reads or makes a value.
_MAY_BE_SILENT = {
    "RESUME", "MAKE_CELL", "COPY_FREE_VARS", "RETURN_GENERATOR", "GEN_START", "NOP", "NOT_TAKEN",
    "POP_TOP", "END_FOR", "POP_ITER", "END_SEND",
}  # fmt: skip
_MATCHES = ("CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH")
_HANDLER_VALUES = 6  # what Python 3.10 pushes for an exception


class Instruction(NamedTuple):
    name: str
    argument: Any
    number: int
    symbol: str  # as `dis` shows the argument, such as "+="
    depth: int
    effect: int  # on the depth, when it does not jump
    kept: int | None  # where an exception lands: how much of the stack survives
    followers: frozenset[int]
    loops: bool


class Program(NamedTuple):
    steps: dict[int, Instruction]  # by the offset that the trace function is told
    starts: frozenset[int]
    caught: dict[int, frozenset[str]]  # by offset: the names in the `except` clauses around it
    cleanup_lines: frozenset[int]  # those that also run while an exception passes, as a `finally` block does


def _instructions(code: CodeType) -> Iterator[tuple[int, dis.Instruction]]:
    """An instruction with a long argument starts at its first prefix."""
    start = None
    for instruction in dis.get_instructions(code):
        start = instruction.offset if start is None else start
        if instruction.opname != "EXTENDED_ARG":
            yield start, instruction
            start = None


def _effect(instruction: dis.Instruction, jump: bool = False) -> int:
    name = instruction.opname
    if name in ("PRECALL", "GEN_START"):
        return 0
    if name == "RETURN_GENERATOR":
        return 1
    if name == "CALL" and sys.version_info[:2] == (3, 11):  # `dis` charges the arguments to PRECALL
        return -1 - instruction.argval
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


class _Flow:
    def __init__(self, code: CodeType) -> None:
        self.instructions = dict(_instructions(code))
        self._next = dict(itertools.pairwise(self.instructions))
        self.depths: dict[int, int] = {}
        self.kept: dict[int, int] = {}
        self._protected: list[tuple[int, int, int]] = []  # the start and end of a stretch, and its handler
        self._walk(0, 0)
        for entry in getattr(dis.Bytecode(code), "exception_entries", ()):
            self.kept[entry.target] = entry.depth
            self._protected.append((entry.start, entry.end, entry.target))
            self._walk(entry.target, entry.depth + 1 + entry.lasti)

    def edges(self, offset: int) -> Iterator[tuple[int, bool]]:
        instruction = self.instructions[offset]
        if instruction.opcode in _JUMPS:
            yield instruction.argval, True
        if instruction.opname not in _NEVER_FALL_THROUGH and offset in self._next:
            yield self._next[offset], False

    def _walk(self, start: int, depth: int) -> None:
        pending = [(start, depth)]
        while pending:
            offset, depth = pending.pop()
            if offset not in self.depths:
                self.depths[offset], instruction = depth, self.instructions[offset]
                pending += [(target, depth + _effect(instruction, jump)) for target, jump in self.edges(offset)]
                if instruction.opname.startswith("SETUP_") and instruction.opcode in _JUMPS:
                    self.kept[instruction.argval] = depth + _effect(instruction, True) - _HANDLER_VALUES
                    self._protected.append((offset, instruction.argval, instruction.argval))

    def heard_from(self, offset: int) -> set[int]:
        """The steps that can be the first one reported, once control reaches `offset`."""
        heard = {offset}
        while self.instructions[offset].opname in _MAY_BE_SILENT and offset in self._next:
            offset = self._next[offset]
            heard.add(offset)
        return heard

    def caught(self) -> dict[int, frozenset[str]]:
        handlers: dict[int, int] = {}
        for start, end, handler in sorted(self._protected):  # an inner stretch starts later, and wins
            handlers |= dict.fromkeys(range(start, end), handler)
        by_handler = {}
        for innermost in set(handlers.values()):
            chain = [innermost]
            while (outer := handlers.get(chain[-1])) is not None and outer not in chain:
                chain.append(outer)
            by_handler[innermost] = frozenset(name for handler in chain for name in self._clauses(handler))
        return {offset: by_handler[handler] for offset, handler in handlers.items() if by_handler[handler]}

    def cleanup_lines(self, code: CodeType) -> frozenset[int]:
        """Python compiles a `finally` block twice: once in the usual path, and once for exceptions alone."""
        usual, pending = set(), [0]
        while pending:
            if (offset := pending.pop()) not in usual:
                usual.add(offset)
                pending += [target for target, _ in self.edges(offset) if target not in self.kept]
        # Every statement loads something. The handlers that Python adds by itself do not.
        acting = {at for at, each in self.instructions.items() if at not in usual and each.opname.startswith("LOAD_")}
        return frozenset(line for start, end, line in code.co_lines() if line and acting & {*range(start, end)})

    def _clauses(self, handler: int) -> Iterator[str]:
        """The last part of each name that the handler matches, and "BaseException" for a bare `except`."""
        offset = self._next[handler] if self.instructions[handler].opname == "PUSH_EXC_INFO" else handler
        while self.instructions[offset].opname != "POP_TOP":
            names: list[str] = []
            while (instruction := self.instructions[offset]).opname not in _MATCHES:
                if instruction.opcode in _JUMPS or instruction.opname in _NEVER_FALL_THROUGH:
                    return  # a `finally`, a `with`, or the end of the clauses
                if instruction.opname.startswith("LOAD_"):
                    names[len(names) - (instruction.opname == "LOAD_ATTR") :] = [str(instruction.argval)]
                offset = self._next[offset]
            yield from names
            offset = self.instructions[offset if instruction.opcode in _JUMPS else self._next[offset]].argval
        yield "BaseException"

    def step(self, offset: int) -> Instruction:
        instruction = self.instructions[offset]
        name, argument = instruction.opname, instruction.argval
        followers = {heard for target, _ in self.edges(offset) for heard in self.heard_from(target)}
        followers |= {offset} if name == "YIELD_FROM" else set()
        loops = instruction.opcode in _JUMPS and argument <= offset
        return Instruction(
            name, argument, instruction.arg or 0, instruction.argrepr,
            self.depths[offset], _effect(instruction), self.kept.get(offset), frozenset(followers), loops,
        )  # fmt: skip


def may_return_true(code: CodeType) -> bool:
    for before, instruction in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opname in ("RETURN_VALUE", "RETURN_CONST"):
            source = instruction if instruction.opname == "RETURN_CONST" else before
            is_merge = source is before and instruction.is_jump_target
            if is_merge or not source.opname.endswith("_CONST") or source.argval:
                return True
    return False


def read(code: CodeType) -> Program:
    # Equal code objects can differ in their constants' types, and in nothing else that matters here.
    return _read(code, id(code))


@functools.lru_cache(maxsize=4096)
def _read(code: CodeType, identity: int) -> Program:
    flow = _Flow(code)
    steps = {offset: flow.step(offset) for offset in flow.depths}
    return Program(steps, frozenset(flow.heard_from(0)), flow.caught(), flow.cleanup_lines(code))
