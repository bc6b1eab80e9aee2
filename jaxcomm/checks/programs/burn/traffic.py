"""Collectives beside a matrix product of like duration, to load links and cores together."""

import functools
import math
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxcomm.checks.programs.burn import products
from jaxcomm.checks.programs.cards import AXIS, ODD, Cards, Checked, missing
from jaxcomm.checks.programs.number_types import NumberType

_CHECKED = ("all-reduce of floats", "all-reduce of integers", "all-gather", "permute")
_MOST_WORDS = 1 << 24
_MIDDLING_WORDS = (1 << 18) + 13  # NCCL has another protocol for these
_SECONDS, _MOST_ROUNDS = 0.1, 64  # of one run


def _words(size: int, seed: jax.Array, rank: ArrayLike) -> jax.Array:
    return (lax.iota(np.uint32, size) + seed) * ODD + rank * (lax.iota(np.uint32, size) + 1)


def _payload(size: int, seed: jax.Array) -> jax.Array:
    return _words(size, seed[0], lax.axis_index(AXIS).astype(np.uint32))


def _collectives(ranks: int, x: jax.Array, seed: jax.Array, round_: jax.Array) -> Any:
    """Returns each collective with its operand and its right result, new in each round."""
    everyone, own = np.arange(ranks, dtype=np.uint32), lax.axis_index(AXIS).astype(np.uint32)
    x, part, few = x + round_, x.size // ranks, min(x.size - 1, _MIDDLING_WORDS)

    def words(size: int, rank: ArrayLike) -> jax.Array:
        return _words(size, seed, rank) + round_

    def addends(rank: ArrayLike) -> jax.Array:
        """Returns whole numbers whose sum over all ranks float32 holds exactly."""
        return (words(x.size, np.uint32(0)) >> 9 + ranks.bit_length()) + rank

    of_all, zero = everyone.sum(dtype=np.uint32), np.uint32(0)
    ring = [(rank, (rank + 1) % ranks) for rank in range(ranks)]
    psum, gather = (functools.partial(f, axis_name=AXIS) for f in (lax.psum, lax.all_gather))
    permute = functools.partial(lax.ppermute, axis_name=AXIS, perm=ring)
    return (
        (psum, *(n.astype(np.float32) for n in (addends(own), ranks * addends(zero) + of_all))),
        (psum, x[:few], words(few, of_all) + (ranks - 1) * words(few, zero)),
        (gather, x[:part], words(part, everyone[:, None])),
        (permute, x, words(x.size, (own + ranks - 1) % ranks)),
    )


def _exchange(
    kind: NumberType, side: int, ranks: int, rounds: int, x: jax.Array, seed: jax.Array
) -> jax.Array:
    """Counts the right rounds of each collective, and the right products."""
    *factors, checksums = products.operands(kind, side, seed)

    def one_round(right: jax.Array, round_: jax.Array) -> tuple[jax.Array, None]:
        for number, (collective, sent, want) in enumerate(_collectives(ranks, x, seed[0], round_)):
            # Between the barriers, XLA has one product to run beside one collective.
            (a, b), sent, right = lax.optimization_barrier((factors, sent, right))
            both = (collective(sent), products.count_if_right(kind, a, b, checksums, right[-1]))
            got, multiplied = lax.optimization_barrier(both)
            right = (
                right.at[number].add((got == want).all().astype(np.uint32)).at[-1].set(multiplied)
            )
        return right, None

    none = jnp.zeros(len(_CHECKED) + 1, np.uint32)
    return lax.scan(one_round, none, lax.iota(np.uint32, rounds))[0]


class Traffic:
    name = "collectives"

    def __init__(self, cards: Cards, load: products.Products) -> None:
        self._cards, self.load = cards, load
        make = functools.partial(_payload, min(load.side**2, _MOST_WORDS))
        self._payload = cards.compile("the making of a payload", make, cards.words(0))
        self.of_the_load: list[Checked] = []  # the products of the last step
        self._build(products.SMALLEST_SIDE, 1)

    def fit(self) -> list[Checked]:
        """Sizes the product to last as long as a collective, and repeats both."""
        checked = [*self._run(), *self._run()]  # the first run also connects
        ideal = self.load.side * (self._seconds / len(_CHECKED) / self.load.seconds) ** (1 / 3)
        side = min(max(2 ** round(math.log2(ideal)), products.SMALLEST_SIDE), self.load.side)
        self._build(side, min(math.ceil(_SECONDS / self._seconds), _MOST_ROUNDS))
        return [*checked, *self._run()]  # before the memory test takes all room

    def step(self) -> list[Checked]:
        enough, self.of_the_load = time.monotonic() + products.STEP_SECONDS, []
        checked = self._run()
        while time.monotonic() < enough:
            checked += self._run()
        return checked

    def _build(self, side: int, rounds: int) -> None:
        cards, zero, self._rounds = self._cards, self._cards.words(0), rounds
        exchange = functools.partial(_exchange, self.load.kind, side, len(cards.devices), rounds)
        given = (cards.make(self._payload, zero), zero)
        self._exchange = cards.compile("collectives under load", exchange, *given, overlapped=True)

    def _run(self) -> list[Checked]:
        cards, rounds, checked = self._cards, self._rounds, []
        seed = cards.words(cards.seed())
        payload, began = cards.make(self._payload, seed), time.perf_counter()
        results = cards.context.run(self._exchange, payload, seed)
        self._seconds = time.perf_counter() - began
        cards.load.computed(self.name, 1, self._seconds)
        for device, result in cards.shards(results).items():
            *rights, load = np.asarray(result)
            wrong, runs = [missing(rounds, right) for right in rights], rounds * len(_CHECKED)
            names = ", ".join(name for name, n in zip(_CHECKED, wrong, strict=True) if n)
            checked.append(Checked(device, rounds, max(wrong), names, joint=True))
            self.of_the_load.append(
                Checked(device, runs, missing(runs, load), "beside collectives")
            )
        return checked
