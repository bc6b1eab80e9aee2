"""Picks the few lines of a large log that are worth reading.

Lines that differ only in their numbers have the same shape. A shape is read when it is new and
holds a keyword, and again only for as long as its lines give clues.
"""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from jaxcomm.explain import vocabulary
from jaxcomm.explain.clues import Clues
from jaxcomm.explain.lines import ESCAPES
from jaxcomm.explain.phrases import any_of, squash

# Takes a block's lines, a position in them and its line number. Returns whether it gave a clue.
Reader = Callable[[list[bytes], int, int], bool]

READ_IN_FULL = 1000  # the first lines, where even a keyword that wrapping has split is found
_NUMBERS = b"0123456789abcdef"
# For the errors that no rule knows.
_GENERAL = (
    b"error fail ncclwarn ncclattn xid except fatal kill traceback exit aborted critical interrupt "
    b"terminated internal: unknown: unavailable: unimplemented: _argument: _exceeded: not_found: "
    b"data_loss:"
)
# XLA's log lines that may be at level E or F, as they look without blanks.
_ERROR_LEVEL = rb"|[ef]\d{5,6}:\d\d:|\.(?:cc|h|cpp):\d+\]"
_KEYWORD_LENGTH = 9
# In these, the number is the message, so it stays in the shape.
_NUMBERED = re.compile(rb"(?i)(?:xid|exit.{0,20}(?:code|status))(?: \([^)]{0,40}\))?[ :=]+-?\d+")
# Every one of these is read, because each "is unstuck" cancels one "may be stuck".
_COUNTED = re.compile(rb"may be stuck|is unstuck")
_MOST_OF_A_SHAPE = 2048
_MOST_REMEMBERED_BYTES = 16 << 20
_LONGEST, _OVERLAP = 4000, 600
_PIECES_READ_IN_FULL = 200
_CONTEXT = 8


class LineFilter:
    def __init__(self, read: Reader, skim: Callable[[bytes, int], None]) -> None:
        """The `skim` callback gets each whole block, with the number of lines before it."""
        self._read, self._skim = read, skim
        self._dull: set[bytes] = set()
        self._dull_bytes = 0
        self._telling: Counter[bytes] = Counter()
        self._pieces = 0
        self.lines = 0

    def feed(self, blocks: Iterable[tuple[bytes, bool]]) -> None:
        for (block, goes_on), (following, _) in itertools.pairwise(
            itertools.chain(blocks, [(b"", False)])
        ):
            shapes = block.translate(None, _NUMBERS).split(b"\n")
            if self.lines < READ_IN_FULL or not self._dull.issuperset(shapes):
                lines = block.split(b"\n") + following[: 1 << 12].split(b"\n")[:_CONTEXT]
                for position in self._worth_reading(lines, shapes):
                    self._take(lines, position, shapes[position])
            self._skim(block, self.lines)
            self.lines += len(shapes) - goes_on

    def _worth_reading(self, lines: list[bytes], shapes: list[bytes]) -> Iterator[int]:
        head = min(max(READ_IN_FULL - self.lines, 0), len(shapes))
        yield from range(head)
        new = set(shapes[head:]) - self._dull - self._telling.keys()
        if new:
            samples = dict(zip(shapes, lines, strict=False))
            ordered = list(new)
            hot = {ordered[n] for n in _with_keywords([samples[shape] for shape in ordered])}
            self._forget(new - hot)
        wanted = set(shapes[head:]) - self._dull
        for position in range(head, len(shapes)) if wanted else ():
            if shapes[position] in wanted and shapes[position] not in self._dull:
                yield position

    def _take(self, lines: list[bytes], position: int, shape: bytes) -> None:
        line, number = lines[position], self.lines + position + 1
        if len(line) > _LONGEST:
            self._take_pieces(line, number)
            self._forget([shape])
            return
        shape += b"".join(_NUMBERED.findall(line))
        if shape not in self._dull:
            mattered = self._read(lines, position, number)
            if number > READ_IN_FULL:
                self._count(shape, line, mattered)

    def _take_pieces(self, line: bytes, number: int) -> None:
        """Reads a long line in pieces; after the first 200, only if a keyword has new context."""
        for at in range(0, len(line), _LONGEST - _OVERLAP):
            piece = line[at : at + _LONGEST]
            text, self._pieces = _searchable(piece), self._pieces + 1
            shapes = {_surroundings(text, hit.start()) for hit in _keywords().finditer(text)}
            if b"xid" in text or b"exit" in text:
                shapes.update(_NUMBERED.findall(piece))
            if shapes - self._dull or (shapes and self._pieces < _PIECES_READ_IN_FULL):
                self._read([piece], 0, number)
                self._forget(shapes)

    def _count(self, shape: bytes, line: bytes, mattered: bool) -> None:
        self._telling[shape] += 1
        spent = not mattered or self._telling[shape] >= _MOST_OF_A_SHAPE
        if spent and not _COUNTED.search(line):
            self._forget([shape])
        if len(self._telling) > _MOST_OF_A_SHAPE:
            self._telling.clear()

    def _forget(self, shapes: Iterable[bytes]) -> None:
        if self._dull_bytes > _MOST_REMEMBERED_BYTES:
            self._dull, self._dull_bytes = set(), 0
        shapes = list(shapes)
        self._dull.update(shapes)
        self._dull_bytes += sum(map(len, shapes)) + 100 * len(shapes)


def _searchable(data: bytes) -> bytes:
    return squash(ESCAPES.sub(b"", data) if b"[" in data else data)


def _surroundings(text: bytes, at: int) -> bytes:
    before, after = text[max(at - 120, 0) : at], text[at : at + 200]
    return b"\n" + before.translate(None, _NUMBERS)[-24:] + after.translate(None, _NUMBERS)[:48]


@functools.cache
def _keywords() -> re.Pattern[bytes]:
    """Returns a pattern of keywords, one of which is in every phrase that is not harmless."""
    keywords = _GENERAL.split()
    for phrase, kind, _ in vocabulary.phrases():
        if kind != "harmless" and not any(k in part for part in phrase.parts for k in keywords):
            keywords.append(max(phrase.parts, key=len)[-_KEYWORD_LENGTH:])
    return re.compile(any_of(sorted(set(keywords))) + _ERROR_LEVEL)


def _with_keywords(lines: list[bytes]) -> Iterator[int]:
    search = _keywords().search
    return (n for n, text in enumerate(_searchable(b"\n".join(lines)).split(b"\n")) if search(text))


def scan_text(text: str) -> Clues:
    clues = Clues()
    LineFilter(clues.read, clues.skim).feed([(text.encode(errors="replace"), False)])
    return clues
