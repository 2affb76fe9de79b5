"""What a code object's instructions say: the depth of its stack, its loops and its live variables."""

from __future__ import annotations

import bisect
import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_NEVER_FALLS_THROUGH = {
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
}
_READS_ALL_LOCALS = {"locals", "vars", "eval", "exec", "_getframe", "currentframe"}
CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION_EX"}


class Instruction(NamedTuple):
    """One instruction, together with the `EXTENDED_ARG`s before it and the caches after it."""

    start: int
    end: int
    name: str
    opcode: int
    argument: int | None
    value: Any  # What the argument stands for: a name, a constant, or the target of a jump.
    line: int | None

    @property
    def jumps(self) -> bool:
        return self.opcode in dis.hasjrel

    @property
    def falls_through(self) -> bool:
        return self.name not in _NEVER_FALLS_THROUGH


class Handler(NamedTuple):
    """An entry of the exception table. Offsets are in bytes."""

    start: int
    end: int
    target: int
    depth: int
    pushes_offset: bool


def variables_of(code: CodeType) -> list[str]:
    """The names of a frame's variables, in the order in which it keeps them."""
    cells = [name for name in code.co_cellvars if name not in code.co_varnames]
    return [*code.co_varnames, *cells, *code.co_freevars]


def _instructions_in(code: CodeType) -> Iterator[Instruction]:
    raw: list[Any] = list(dis.get_instructions(code))
    ends = [one.offset for one in raw[1:]] + [len(code.co_code)]
    start = 0
    for one, end in zip(raw, ends):
        if one.opname != "EXTENDED_ARG":
            line = one.positions.lineno
            yield Instruction(start, end, one.opname, one.opcode, one.arg, one.argval, line)
            start = end


class Bytecode:
    """The analysis of one code object. Get it with `bytecode_of`."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.instructions = list(_instructions_in(code))
        self._starts = [one.start for one in self.instructions]
        entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        self.handlers = [Handler(*entry) for entry in entries]
        self.depths: dict[int, int] = {}  # Before each instruction that can be reached.
        self._excepts: dict[int, tuple[int, ...]] = {}
        self._follow_the_flow()
        # The `yield from` loop jumps back too, but it is not one of the function's own.
        backward = (one for one in self.instructions if one.jumps and one.value <= one.start)
        self._turns = [one for one in backward if self._is_a_turn(one)]
        self._heads = {offset for one in self._turns for offset in (one.start, one.value)}

    def _is_a_turn(self, jump: Instruction) -> bool:
        # Since Python 3.12 an `except` block stands at the end, and jumps back when it is over.
        return not jump.name.endswith("NO_INTERRUPT") and jump.start in self._reached_from(
            jump.value
        )

    def at(self, offset: int) -> Instruction:
        """The instruction that covers this offset."""
        return self.instructions[bisect.bisect_right(self._starts, offset) - 1]

    def handler_of(self, offset: int) -> Handler | None:
        """Where an exception at this offset goes."""
        return next((one for one in self.handlers if one.start <= offset < one.end), None)

    def _following(self, one: Instruction) -> list[int]:
        found = [one.end] if one.falls_through else []
        if one.jumps:
            found.append(one.value)
        if handler := self.handler_of(one.start):
            found.append(handler.target)
        return found

    def _reached_from(self, offset: int) -> set[int]:
        reached, waiting = set(), [offset]
        while waiting:
            if (offset := waiting.pop()) not in reached:
                reached.add(offset)
                waiting += self._following(self.at(offset))
        return reached

    def _follow_the_flow(self) -> None:
        # With each offset and depth goes the depth at which each open `except` block has begun.
        waiting: list[tuple[int, int, tuple[int, ...]]] = [(0, 0, ())]
        while waiting:
            offset, depth, excepts = waiting.pop()
            if offset in self.depths:
                continue
            one = self.at(offset)
            self.depths[offset] = depth
            self._excepts[offset] = excepts
            if handler := self.handler_of(offset):
                still_open = tuple(begun for begun in excepts if begun <= handler.depth)
                entered = handler.depth + handler.pushes_offset + 1
                waiting.append((handler.target, entered, still_open))
            if one.name == "PUSH_EXC_INFO":
                excepts = (*excepts, depth)
            elif one.name == "POP_EXCEPT":
                excepts = excepts[:-1]
            if one.jumps:
                effect = dis.stack_effect(one.opcode, one.argument, jump=True)
                waiting.append((one.value, depth + effect, excepts))
            if one.name == "RETURN_GENERATOR":  # What the first `next` sends is not counted.
                waiting.append((one.end, 1, excepts))
            elif one.falls_through:
                effect = dis.stack_effect(one.opcode, one.argument, jump=False)
                waiting.append((one.end, depth + effect, excepts))

    def open_excepts(self, offset: int) -> list[int]:
        """For each block around this that handles an exception: where the stack has the one before."""
        return [depth - 1 for depth in self._excepts[self.at(offset).start]]

    def is_between_iterations(self, offset: int) -> bool:
        """Whether a loop turns here."""
        return self.at(offset).start in self._heads

    def is_in_a_loop(self, offset: int) -> bool:
        """Whether this lies within a loop's instructions."""
        return any(turn.value <= offset < turn.end for turn in self._turns)

    def call_at(self, offset: int) -> Instruction | None:
        """The call that is being made at this offset, if one is."""
        one = self.at(offset)
        if one.name == "PRECALL":  # In Python 3.11 this makes some calls itself.
            one = self.at(one.end)
        return one if one.name in CALLS else None

    def only_returns(self, call: Instruction) -> bool:
        """Whether nothing is left to do after this call but to pass on its result or its error."""
        return self.at(call.end).name == "RETURN_VALUE" and not self.handler_of(call.start)

    def may_read(self, name: str, offset: int) -> bool:
        """Whether the code may yet read a variable's present value, when it goes on from here."""
        if not _READS_ALL_LOCALS.isdisjoint(self.code.co_names):
            return True
        seen, waiting = set(), [offset]
        while waiting:
            if (offset := waiting.pop()) in seen:
                continue
            seen.add(offset)
            one = self.at(offset)
            is_a_variable = one.opcode in dis.haslocal or one.opcode in dis.hasfree
            # Since Python 3.13 one instruction can do for two variables.
            named = one.value if type(one.value) is tuple else (one.value,)
            if not (is_a_variable and name in named):
                waiting += self._following(one)
            elif one.name == "DELETE_FAST" or one.name.count("STORE_FAST") == len(named):
                continue
            elif not (one.name == "STORE_FAST_LOAD_FAST" and named[0] == name):
                return True
        return False


@functools.lru_cache(maxsize=512)
def bytecode_of(code: CodeType) -> Bytecode:
    """The analysis of a code object, which is kept."""
    return Bytecode(code)
