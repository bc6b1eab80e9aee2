"""The decisions that make up a program. Each has a name, and its first option is the simplest."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


class Choices:
    """Draws from a seed, or repeats the decisions that it is given."""

    def __init__(self, source: str | Mapping[str, int]) -> None:
        self._source = source
        self.scope = ""
        self.made: dict[str, int] = {}

    def pick(self, name: str, options: Sequence[T]) -> T:
        label = f"{self.scope}{name}"
        if isinstance(self._source, str):
            # A hash, since Python does not promise that its own generators stay the same.
            digest = hashlib.sha256(f"{self._source}/{label}".encode()).digest()
            number = int.from_bytes(digest[:8], "big") % len(options)
        else:
            number = min(self._source.get(label, 0), len(options) - 1)
        self.made[label] = number
        return options[number]

    def between(self, name: str, least: int, most: int) -> int:
        return self.pick(name, range(least, most + 1))

    def flag(self, name: str, one_in: int = 2) -> bool:
        return self.pick(name, [False] * (one_in - 1) + [True])
