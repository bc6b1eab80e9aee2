"""Reads buffers, collectives and their source lines from the text of a compiled XLA program."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import jaxcomm
from jaxcomm.core.costs import Arrays

_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)")
_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.-]+) .*\{$")
_SHAPE = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
# An asynchronous one counts where it ends, as its start lists the operands too.
_COLLECTIVE = re.compile(
    r"(all-reduce|all-gather|reduce-scatter|(?:ragged-)?all-to-all|collective-\w+)(?:-done)?"
)
_WITHOUT_A_BUFFER = re.compile(
    r"parameter|constant|(get-)?tuple(-element)?|bitcast|while|call|conditional|opt-barrier"
    r"|.*-start|async-done"
)
_REMATERIALISED = re.compile(r"Involuntary full rematerialization.*?([\w.-]+) = (\S+) (.*)", re.I)
_OURS = os.path.dirname(jaxcomm.__file__) + os.sep
_MOST_STEPS_BACK = 4  # to an operand, for an operation that has no line of its own


@dataclass(frozen=True)
class _Instruction:
    shape: str
    opcode: str
    rest: str
    computation: str


class Module:
    def __init__(self, text: str) -> None:
        self._instructions: dict[str, _Instruction] = {}
        self._tables: dict[str, dict[str, str]] = {}  # of source lines, in newer releases
        section = ""
        for line in text.splitlines():
            if found := _INSTRUCTION.match(line):
                self._instructions[found[1]] = _Instruction(found[2], found[3], found[4], section)
            elif found := _COMPUTATION.match(line) or re.fullmatch(r"(\w+)", line):
                section = found[1]
            elif found := re.match(r"(\d+) (.*)", line):
                self._tables.setdefault(section, {})[found[1]] = found[2]

    def collectives(self) -> tuple[Arrays, ...]:
        found = ((_COLLECTIVE.fullmatch(x.opcode), x) for x in self._instructions.values())
        return _grouped((kind[1], each.shape, self._source(each)) for kind, each in found if kind)

    def buffers(self) -> tuple[Arrays, ...]:
        """Returns what the program's operations write. What is inside a fusion is never stored."""
        everything = self._instructions.values()
        fusions = (each.rest for each in everything if each.opcode == "fusion")
        fused = {name for rest in fusions for name in re.findall(r"calls=%?([\w.-]+)", rest)}
        return _grouped(
            ("", shape[0], self._source(each))
            for each in everything
            if each.computation not in fused and not _WITHOUT_A_BUFFER.fullmatch(each.opcode)
            for shape in _SHAPE.finditer(each.shape)
        )

    def rematerialised(self, log: str) -> tuple[Arrays, ...]:
        """Reads the partitioner's warnings. Ask the module as the partitioner received it."""
        return _grouped(
            ("", shape, self._source(self._instructions.get(name, _Instruction("", "", rest, ""))))
            for name, shape, rest in _REMATERIALISED.findall(log)
        )

    def _source(self, instruction: _Instruction, steps: int = _MOST_STEPS_BACK) -> str:
        """Prefers the user's line to a library's."""
        frames = self._frames(_number("stack_frame_id", instruction.rest))
        if found := re.search(r'source_file="(.*?)" source_line=(\d+)', instruction.rest):
            frames = [f"{found[1]}:{found[2]}"]
        if frames := [each for each in frames if not each.startswith(_OURS)]:
            return next((each for each in frames if "-packages/" not in each), frames[0])
        names = re.findall(r"%([\w.-]+)", instruction.rest)
        operand = next(filter(None, map(self._instructions.get, names)), None)
        return self._source(operand, steps - 1) if operand and steps else ""

    def _frames(self, number: str) -> list[str]:
        """Returns the lines of a stack, the innermost first."""
        frames, stacks = dict[str, str](), self._tables.get("StackFrames", {})
        while number in stacks and number not in frames:
            place = self._tables["FileLocations"][_number("file_location_id", stacks[number])]
            file = self._tables["FileNames"][_number("file_name_id", place)].strip('"')
            frames[number] = f"{file}:{_number(' line', place)}"
            # XLA writes a parent's number with one added.
            number = str(int(_number("parent_frame_id", stacks[number]) or 0) - 1)
        return list(frames.values())


def _number(name: str, text: str) -> str:
    found = re.search(rf"{name}=(\d+)", text)
    return found[1] if found else ""


def _grouped(arrays: Iterable[tuple[str, str, str]]) -> tuple[Arrays, ...]:
    numbers, sizes = Counter[tuple[str, str, str]](), Counter[tuple[str, str, str]]()
    for kind, written, source in arrays:
        shapes = list(_SHAPE.finditer(written))
        if shapes:
            name = max(shapes, key=_size)[0] + f" and {len(shapes) - 1} more" * bool(shapes[1:])
            numbers[kind, name, source] += 1
            sizes[kind, name, source] += sum(map(_size, shapes))
    return tuple(Arrays(*key, numbers[key], size) for key, size in sizes.most_common())


def _size(shape: re.Match[str]) -> int:
    elements = math.prod(int(size) for size in shape[3].split(",") if size)
    return -(-elements * int(shape[2] or 8) // 8)
