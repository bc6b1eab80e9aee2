"""Fills device memory with words that depend on their position, then with their inverse."""

import functools
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcomm.checks.programs.burn.products import STEP_SECONDS
from jaxcomm.checks.programs.cards import Cards, Checked
from jaxcomm.core.text import count
from jaxcomm.device.room import free_on_the_host
from jaxcomm.node.survey.cuda import free_and_taken

Line = tuple[int, int]  # a pattern: the first word, and the step from each word to the next

_WORD = 4
# A cell may be disturbed only while it and its neighbours have certain values. Zeros and then ones
# make every cell rise at once, and random patterns try the other cases.
_ZEROS: Line = (0, 0)
_MOST_PATTERNS = 16  # between the two holds
_LARGEST_BLOCK = 1 << 28
_LEAST_BLOCKS = 32
_LEAST_BYTES = 64 << 20
_SHARE_IN_AN_EXPERIMENT = 0.95
_ON_VIRTUAL_DEVICES = 4  # large messages' worth
# XLA's allocator keeps books on the host, of 1/32 of its pool. They get a third of what is free.
_POOL_FOR_A_HOST_BYTE = 32 // 3


def room(cards: Cards) -> int:
    """Returns the free bytes of the fullest device, including unused ones in XLA's pool."""
    platform = cards.context.platform
    if platform.virtual:
        return _ON_VIRTUAL_DEVICES * platform.large_bytes(len(cards.devices))
    cards.context.phase("ask for the free memory", "run", cards.devices)
    return min(free for free, _ in _free_and_held(cards))


def to_fill_up_to(cards: Cards, taken: int) -> int:
    """Returns the bytes that a test must write until so many of each card's are taken."""
    return taken and max(taken - held for _, held in _free_and_held(cards))


def _free_and_held(cards: Cards) -> Iterator[tuple[int, int]]:
    for device in cards.mesh.devices:
        pool = device.memory_stats() or {}
        idle = max(int(pool.get("pool_bytes", 0) - pool.get("bytes_in_use", 0)), 0)
        free, taken = free_and_taken(device.local_hardware_id)
        yield free + idle, taken - idle


def most_for_an_experiment(cards: Cards, room: int, least: int) -> float:
    """Returns the bytes that it may fill. Another job on a card is left room to double."""
    held = max(held for _, held in _free_and_held(cards))
    spare = max(room - held, 2 * least)
    return min(_SHARE_IN_AN_EXPERIMENT * room, spare, most_for_the_host(cards))


def most_for_the_host(cards: Cards) -> float:
    """Returns the largest pool on each device that the host has the memory for."""
    free = free_on_the_host()
    return math.inf if free is None else free * _POOL_FOR_A_HOST_BYTE / len(cards.devices)


def in_use_at_most(cards: Cards) -> int:
    held = (device.memory_stats() or {} for device in cards.mesh.devices)
    return int(max(each.get("peak_bytes_in_use", 0) for each in held))


def _pattern(words: int, line: jax.Array) -> jax.Array:
    return line[0] + line[1] * lax.iota(np.uint32, words)


def _empty(size: int, seed: jax.Array) -> jax.Array:
    return jnp.full(max(size // _WORD, 1), seed[0])


def _rewrite(block: jax.Array, line: jax.Array) -> jax.Array:
    return _pattern(block.size, line)


def _wrong_bits(block: jax.Array, line: jax.Array) -> jax.Array:
    differences = block ^ _pattern(block.size, line)
    return jnp.reshape(lax.reduce(differences, np.uint32(0), lax.bitwise_or, (0,)), 1)


def _locate(block: jax.Array, line: jax.Array) -> jax.Array:
    right = _pattern(block.size, line)
    first = jnp.argmax(block != right)
    figures = ((block != right).sum(), first, block[first], right[first])
    return jnp.stack([figure.astype(np.uint32) for figure in figures])


def _inverse(line: Line) -> Line:
    return ~line[0], -line[1]


@dataclass
class _Block:
    number: int
    array: jax.Array
    line: Line
    written: float  # when


class Blocks:
    """Writes, inverts and reads blocks of one size."""

    def __init__(self, cards: Cards, room: float, least: int = 0) -> None:
        """At `least` so many bytes are tested, however little time there is."""
        self.cards, self._least = cards, max(least, _LEAST_BYTES)
        self.size = min(2 ** int(math.log2(max(room / _LEAST_BLOCKS, 1024))), _LARGEST_BLOCK)
        line, write = cards.words(0, 0), functools.partial(_pattern, self.size // _WORD)
        self._write = cards.compile("the writing of memory", write, line)
        block = cards.make(self._write, line)
        self._verify = cards.compile("the reading of memory", _wrong_bits, block, line)
        self._rewrite = cards.compile("the inverting of memory", _rewrite, block, line, donate=(0,))

    def fill(self, size: float, until: float) -> list[_Block]:
        """Writes all before any is read, to defeat caches and expose aliased cells."""
        cards, blocks = self.cards, list[_Block]()
        while not blocks or (len(blocks) + 1) * self.size <= size:
            if len(blocks) * self.size >= self._least and time.monotonic() > until:
                break
            line = self.random_line()
            try:
                array = cards.make(self._write, cards.words(*line))
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error) or not blocks:
                    raise
                break  # another process has taken the rest
            blocks.append(_Block(len(blocks), array, line, time.monotonic()))
        return blocks

    def write(self, block: _Block, line: Line) -> None:
        block.line, block.written = line, time.monotonic()
        block.array = self.cards.make(self._rewrite, block.array, self.cards.words(*line))

    def invert(self, block: _Block) -> None:
        self.write(block, _inverse(block.line))

    def try_pattern(self, block: _Block, line: Line) -> list[Checked]:
        """Writes and reads a pattern, and then its inverse."""
        self.write(block, line)
        checked = self.read(block)
        self.invert(block)
        return checked + self.read(block)

    def random_line(self) -> Line:
        """Each block gets its own, so that no two are alike."""
        return self.cards.seed(), self.cards.seed() | 1

    def read(self, block: _Block) -> list[Checked]:
        cards, array, checked = self.cards, block.array, []
        line = cards.words(*block.line)
        for device in cards.devices:
            array = cards.strike("memory", device, array).after(array)
        for device, wrong in cards.shards(cards.make(self._verify, array, line)).items():
            bits = int(np.asarray(wrong)[0])
            detail = self._place(device, block.number, array, line, bits) if bits else ""
            checked.append(Checked(device, 1, int(bits != 0), detail))
        return checked

    def _place(self, device: int, number: int, block: jax.Array, line: jax.Array, bits: int) -> str:
        cards = self.cards
        search = cards.compile("the search of memory", _locate, block, line)
        found = np.asarray(cards.shards(cards.make(search, block, line))[device])
        wrong, first, got, right = map(int, found)
        start = number * self.size
        if not wrong:
            return f"bits {bits:#010x} were wrong once, in the {self.size:,} bytes from {start:,}"
        address = cards.shards(block)[device].unsafe_buffer_pointer() + first * _WORD
        return (
            f"{count(wrong, 'word')} with wrong bits {bits:#010x}; the first is at byte "
            f"{start + first * _WORD:,} of the test (address {address:#x}), and reads {got:#010x} "
            f"for {right:#010x}"
        )


class Passes:
    """Writes, reads and inverts memory at once. It holds none in between, so other work can."""

    name = "memory"

    def __init__(self, blocks: Blocks, size: float, until: float) -> None:
        self._blocks, self._size, self.until = blocks, size, until
        self.tested = 0  # bytes, in the fullest pass

    def step(self) -> list[Checked]:
        blocks, start, checked = self._blocks, time.monotonic(), []
        # The first writing is about a sixth of the work.
        written = blocks.fill(self._size, start + (self.until - start) / 6)
        for block in written:
            checked += blocks.read(block)
            blocks.invert(block)
        checked += [each for block in written for each in blocks.read(block)]
        for block in written[self.tested // blocks.size :]:  # those that no pass has reached yet
            checked += blocks.try_pattern(block, _ZEROS)
        self.tested = max(self.tested, len(written) * blocks.size)
        blocks.cards.load.busy += time.monotonic() - start
        return checked


class Retention:
    """Holds a pattern for the first half of a burn, and its inverse for the second."""

    name = "retention"

    def __init__(self, blocks: Blocks, size: float, kept_free: int, until: float) -> None:
        cards = blocks.cards
        # Other work needs its room in one piece, so that is taken while the rest is filled.
        empty = functools.partial(_empty, kept_free)
        reserve = cards.compile("the reserving of memory", empty, cards.words(0))
        reserved = cards.make(reserve, cards.words(0))
        self._blocks, self._held = blocks, blocks.fill(size, until)
        reserved.delete()
        self._turns = itertools.cycle(self._held)
        self.tested, self.seconds = len(self._held) * blocks.size, math.inf  # of the shorter hold

    def step(self) -> list[Checked]:
        """Reads a few blocks, in turn."""
        start, checked = time.monotonic(), list[Checked]()
        while not checked or time.monotonic() < start + STEP_SECONDS:
            checked += self._blocks.read(next(self._turns))
        self._blocks.cards.load.busy += time.monotonic() - start
        return checked

    def turn_over(self, until: float) -> list[Checked]:
        """Ends the first hold and begins the second, with other patterns in between."""
        blocks, checked = self._blocks, self._end_a_hold()
        held = [block.line for block in self._held]
        for number in range(_MOST_PATTERNS):
            if number and time.monotonic() > until:
                break
            for block in self._held:
                checked += blocks.try_pattern(block, blocks.random_line() if number else _ZEROS)
        for block, line in zip(self._held, held, strict=True):
            blocks.write(block, _inverse(line))
        return checked

    def finish(self) -> list[Checked]:
        checked = self._end_a_hold()
        for block in self._held:
            block.array.delete()
        return checked

    def _end_a_hold(self) -> list[Checked]:
        checked = []
        for block in self._held:
            self.seconds = min(time.monotonic() - block.written, self.seconds)
            checked += self._blocks.read(block)
        return checked
