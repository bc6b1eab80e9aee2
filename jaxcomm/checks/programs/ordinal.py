"""ordinal.*: each device by itself.

It catches an executable that is built for one device and refused by another, and a device that
computes wrongly. A pass says nothing of the links between devices.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomm.device import oracles, payloads
from jaxcomm.device.context import CheckContext
from jaxcomm.models.problem import Array, Tree

_SIDE = 128
_DEPTH = 64  # of the large product, which needs many tiles and not long sums
_ARRAYS_STORED = 2
_ODD_MULTIPLIER = np.uint32(0x9E3779B1)


def _scramble(words: jax.Array) -> Tree:
    return {"words": words * _ODD_MULTIPLIER}


def _multiply(a: jax.Array, b: jax.Array) -> Tree:
    return {"product": jnp.matmul(a, b, precision="high")}


def _compute(a: jax.Array, b: jax.Array, words: jax.Array) -> Tree:
    return {**_multiply(a, b), **_scramble(words)}


def executable(context: CheckContext) -> None:
    """Checks an exact matrix product, and integer arithmetic that uses every bit."""
    (device,) = context.task.devices
    rng = np.random.default_rng(context.task.seed)
    a, b = rng.integers(-127, 128, (2, _SIDE, _SIDE)).astype(np.float32)
    words = payloads.bits(context.task.seed, 0, 0, _SIDE * _SIDE)
    want = {"product": a.astype(np.float64) @ b, "words": words * _ODD_MULTIPLIER}

    there = context.alone(device)
    if len(context.devices) == 1:
        # With no other device for a control, only this can tell the card from the software.
        _store(context, words)
    if not context.platform.virtual:
        # XLA runs kernels to tune a product, so a card that hangs would look like a slow compiler.
        (placed,) = context.place("words", (words,), there)
        first = context.compile("a first kernel", _scramble, (placed,), {"words": there})
        got = context.read(first.name, context.run(first, placed))
        context.record(first.name, "exact", (device,), oracles.exact(got, {"words": want["words"]}))
    arguments = context.place("the operands", (a, b, words), there)
    program = context.compile("a matrix product", _compute, arguments, dict.fromkeys(want, there))
    got = context.read(program.name, context.run(program, *arguments))
    context.record(program.name, "exact", (device,), oracles.exact(got, want))


def eager(context: CheckContext) -> None:
    """Checks eager operations that one release got wrong on one GPU model (JAX issue 40633)."""
    (device,), seed = context.task.devices, context.task.seed

    def operations() -> Tree:
        uniform = jax.random.uniform(jax.random.key(seed % 2**31), (_SIDE,), np.float32)
        return {
            "ones + 1": jnp.ones(4, np.float32) + 1,
            "round(sqrt(512))": jnp.round(jnp.sqrt(np.array([512, 2], np.float32))),
            "arange * 1001": jnp.arange(_SIDE, dtype=np.float32) * 1001,
            "floor(uniform)": jnp.floor(uniform),
        }

    want = {
        "ones + 1": np.full(4, 2),
        "round(sqrt(512))": np.array([23, 1]),
        "arange * 1001": np.arange(_SIDE) * 1001,
        "floor(uniform)": np.zeros(_SIDE),
    }
    what = "operations outside jit"
    got = context.read(what, context.run_eagerly(what, operations, device))
    context.record(what, "exact", (device,), oracles.exact(got, want))


def large(context: CheckContext) -> None:
    """Stores large arrays, and checks an exact product large enough to occupy every core.

    On a GPU the product has 512 tiles of 128 x 256, for some 100 to 200 multiprocessors.
    """
    (device,), seed = context.task.devices, context.task.seed
    words = payloads.large_words(context.platform, 2)
    # They are kept until the end, so that each takes memory of its own.
    kept = []
    for number in range(_ARRAYS_STORED):
        context.phase("make words to store", "host")
        kept.append(_store(context, payloads.bits(seed, device, number, words)))
    kept.clear()

    side, there = math.isqrt(words), context.alone(device)
    a, b = np.random.default_rng(seed).integers(-127, 128, (2, side, _DEPTH)).astype(np.float32)
    arguments = context.place("the operands", (a, b.T.copy()), there)
    # It tests the card and not the compiler, so tuning it would only cost time.
    program = context.compile(
        "a large product", _multiply, arguments, {"product": there}, tuned=False
    )
    got = context.read(program.name, context.run(program, *arguments))
    context.record(program.name, "exact", (device,), oracles.exact(got, {"product": a @ b.T}))


def _store(context: CheckContext, words: Array) -> jax.Array:
    (device,) = context.task.devices
    stored = context.copy("words to the device", words, context.alone(device))
    mismatches = oracles.bitwise(context.read("stored words", {"words": stored}), {"words": words})
    context.record("stored words", "bitwise", (device,), mismatches)
    return stored
