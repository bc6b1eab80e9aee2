"""Runs a group of kernels on every multiprocessor of some cards, and judges the results.

A device repeats the operands, so the host has few answers to compute. Of all the copies' results
at one place, it sends back only the least, the greatest and a checksum.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcomm.checks.programs.cards import Cards, missing
from jaxcomm.checks.programs.kernels.kernel import Answer, Draw, Group, Outcome, is_float
from jaxcomm.device import compat
from jaxcomm.models.problem import Array

_MULTIPLE = 16  # of the number of copies, so that libraries find aligned sizes


@dataclass(frozen=True)
class Verdict:
    """What one device made of some runs on the same operands."""

    outcomes: tuple[Outcome, ...]  # of the first run, for each kernel
    varied: int  # runs whose bits differ from those of the first
    summary: bytes
    seconds: float

    @property
    def wrong(self) -> list[Outcome]:
        """Returns the wrong kernels, first those that point at the card."""
        return sorted((f for f in self.outcomes if f.wrong), key=lambda each: not each.signature)


class Battery:
    """A group of kernels, compiled for the cards of one model."""

    def __init__(self, cards: Cards, group: Group, copies: int) -> None:
        self.cards, self.group = cards, group
        self.copies = _MULTIPLE * math.ceil(copies / _MULTIPLE)
        self._draws = _draws_of(group)
        # An experiment that repeats only this group must get the same operands.
        self._rng = np.random.default_rng([cards.context.task.seed, *group.name.encode()])
        drawn = {draw: draw(np.random.default_rng(0)) for draw in self._draws}
        with self._types():
            cards.context.phase(f"trace {group.name}", "trace", cards.devices)
            self._results = [
                jax.eval_shape(kernel.function, *map(drawn.get, kernel.draws()))
                for kernel in group.kernels
            ]
            self._key_bytes = max(4, *(each.dtype.itemsize for each in self._results))
            words = 3 * sum(each.size for each in self._results) * self._key_bytes // 4
            self._start = cards.place(np.zeros(2 + words, np.uint32))
            given = (*map(cards.place, drawn.values()), self._start)
            run = functools.partial(_run, group, self.copies)
            self._program = cards.compile(group.name, run, *given)

    @property
    def scratch_bytes(self) -> int:
        return self._program.scratch_bytes

    def run(self, times: int = 1) -> dict[int, Verdict]:
        """Draws new operands, and runs on them so many times."""
        cards, rng = self.cards, self._rng
        cards.context.phase(f"compute the answers of {self.group.name}", "host")
        drawn = {draw: draw(rng) for draw in self._draws}
        answers = [
            Answer(k, drawn, r) for k, r in zip(self.group.kernels, self._results, strict=True)
        ]
        with self._types():
            given = tuple(map(cards.place, drawn.values()))
            finished = cards.repeat(self._program, given, self._start, times)
        cards.context.phase(f"judge {self.group.name}", "host")
        judged: dict[bytes, tuple[Outcome, ...]] = {}  # healthy cards send the same
        verdicts = {}
        for device, each in finished.items():
            if (summary := each.values[2:].tobytes()) not in judged:
                judged[summary] = tuple(self._judge(answers, each.values[2:]))
            varied = missing(times, each.values[1])
            verdicts[device] = Verdict(judged[summary], varied, summary, each.seconds)
        return verdicts

    def _judge(self, answers: list[Answer], words: Array) -> Iterator[Outcome]:
        keys = words.view(f"u{self._key_bytes}").reshape(3, -1)
        of_the_summary = _of_the_summary(keys[0], keys[1], keys[2], self.copies)
        for answer, result in zip(answers, self._results, strict=True):
            (least, greatest, _), keys = np.split(keys, [result.size], axis=1)
            extremes = (_values(least, result), _values(greatest, result))
            yield answer.judge(*extremes, self.cards.context.platform.has_cards)
        yield of_the_summary

    def _types(self) -> contextlib.AbstractContextManager[Any]:
        return compat.with_float64() if self.group.wide else contextlib.nullcontext()


def _draws_of(group: Group) -> list[Draw]:
    return list(dict.fromkeys(draw for kernel in group.kernels for draw in kernel.draws()))


def _run(group: Group, copies: int, *given: jax.Array) -> jax.Array:
    """Updates the last argument: the number of runs, those like the first, and its summary.

    The barriers keep XLA from computing a kernel once and repeating the result.
    """
    *operands, seen = given
    drawn = dict(zip(_draws_of(group), operands, strict=True))
    repeated = {
        draw: lax.optimization_barrier(jnp.tile(x, (copies,) + (1,) * (x.ndim - 1)))
        for draw, x in drawn.items()
        if any(draw in kernel.operands for kernel in group.kernels)
    }
    results = (
        kernel.function(*map(repeated.get, kernel.operands), *map(drawn.get, kernel.weights))
        for kernel in group.kernels
    )
    keys = [_keys(lax.optimization_barrier(each), copies) for each in results]
    summary = _summary(lax.optimization_barrier(jnp.concatenate(keys, 1)))
    first = jnp.where(seen[0] == 0, summary, seen[2:])
    return jnp.concatenate([seen[:1] + 1, seen[1:2] + (summary == first).all(), first])


def _keys(results: jax.Array, copies: int) -> jax.Array:
    """Returns a row for each copy, of unsigned integers that are ordered as its results are."""
    dtype = results.dtype
    if dtype != np.bool_:
        results = _in_order(lax.bitcast_convert_type(results, f"uint{8 * dtype.itemsize}"), dtype)
    return results.astype(np.uint32 if dtype.itemsize <= 4 else np.uint64).reshape(copies, -1)


def _summary(keys: jax.Array) -> jax.Array:
    """Returns the least, the greatest and the sum of each column, as uint32 words."""
    parts = jnp.concatenate([keys.min(0), keys.max(0), keys.sum(0, keys.dtype)])
    return lax.bitcast_convert_type(parts, np.uint32).ravel()


def _of_the_summary(least: Array, greatest: Array, total: Array, copies: int) -> Outcome:
    """Checks that some copies could have this sum and these extremes. The sums wrap around."""
    spread, excess = greatest - least, total - least * least.dtype.type(copies)
    others = least.dtype.type(copies - 1)
    is_narrow = spread <= np.iinfo(spread.dtype).max // copies
    wrong = (least > greatest) | (is_narrow & ((excess < spread) | (excess > others * spread)))
    where = tuple(map(int, np.flatnonzero(wrong)[:1]))
    counts = (int(wrong.sum()), wrong.size, where)
    return Outcome(
        "the summary of the copies", 0.0, *counts, "a sum that does not fit", "one that does"
    )


def _in_order(words: Any, dtype: Any, back: bool = False) -> Any:
    """Maps the bits of floats to integers in the same order, or back. A NaN goes to one end."""
    if not is_float(dtype):
        return words
    unsigned, width = words.dtype.type, 8 * words.dtype.itemsize
    sign, top = words >> unsigned(width - 1), unsigned(1 << width - 1)
    return words ^ (top | (top - unsigned(1)) * (sign ^ unsigned(back)))


def _values(keys: Array, like: jax.ShapeDtypeStruct) -> Array:
    words = _in_order(keys.astype(f"u{like.dtype.itemsize}"), like.dtype, back=True)
    return np.asarray(words.view(like.dtype).reshape(like.shape))
