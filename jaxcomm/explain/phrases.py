"""The notation of the rules' phrases, and their matching in linear time.

A phrase is matched without regard to case, blanks and quotes, so wrapping does not break it.
`{a|b}` is a choice, ` ... ` is a short gap, and the text after ` !! ` vetoes a match near it.
"""

import bisect
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

GAP = 250
_LOWER = bytes(range(256)).lower()
_IGNORED = b" \t\r\f\v'\"`\\\0"


def squash(text: bytes) -> bytes:
    """Lowercases the text and drops blanks, quotes and backslashes, but keeps newlines."""
    return text.translate(_LOWER, _IGNORED)


def unsquashed_place(text: str, place: int) -> int:
    """Converts an offset in the squashed text to one in the original text."""
    places = range(len(text))
    return place and bisect.bisect_left(places, place, key=lambda n: len(squash(text[:n].encode())))


class Phrase(NamedTuple):
    parts: tuple[bytes, ...]
    excuses: tuple[bytes, ...]

    def find(self, text: bytes, start: int, stop: int) -> tuple[int, int] | None:
        """Returns the span of the first match in squashed text that begins in [start, stop)."""
        first = self.parts[0]
        while (begin := text.find(first, start, stop + len(first) - 1)) >= 0:
            end, start = begin + len(first), begin + 1
            for part in self.parts[1:]:
                if (at := text.find(part, end, end + GAP + len(part))) < 0:
                    break
                end = at + len(part)
            else:
                around = text[max(begin - GAP, 0) : end + GAP]
                if not any(excuse in around for excuse in self.excuses):
                    return begin, end
        return None


def parse(lines: str) -> Iterator[Phrase]:
    for line in filter(str.strip, lines.splitlines()):
        wanted, *excuses = line.split(" !! ")
        unless = tuple(squash(each.encode()) for excuse in excuses for each in _spellings(excuse))
        for spelling in _spellings(wanted):
            yield Phrase(tuple(squash(part.encode()) for part in spelling.split(" ... ")), unless)


def _spellings(text: str) -> Iterator[str]:
    pieces = re.split(r"\{(.*?)\}", text)
    choices = [piece.split("|") if n % 2 else [piece] for n, piece in enumerate(pieces)]
    return map("".join, itertools.product(*choices))


def any_of(words: list[bytes]) -> bytes:
    """Returns a regex for sorted words as a trie, which is ten times as fast as trying each."""
    if not words[0] or len(words) == 1:
        return re.escape(words[0])
    branches = itertools.groupby(words, lambda word: word[:1])
    rests = (re.escape(first) + any_of([word[1:] for word in same]) for first, same in branches)
    return b"(?:" + b"|".join(rests) + b")"
