"""Data to move between devices. It tells zeros, stale data and misrouted data apart."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcomm.core.platforms import Platform
from jaxcomm.models.problem import Array

# What a receive buffer holds beforehand. As a float32 it is a NaN.
POISON = np.uint32(0x7FDEAD01)
SMALL_WORDS = 1024


def bits(seed: int, sender: int, round_: int, words: int) -> Array:
    """Returns pseudorandom uint32s that depend on the seed, sender, round and position."""
    raw = np.random.PCG64([seed, sender, round_]).random_raw((words + 1) // 2)
    return np.asarray(raw).view(np.uint32)[:words]


def addends(
    seed: int, sender: int, round_: int, count: int, senders: int, dtype: Any = np.float32
) -> Array:
    """Returns whole floats, as large as possible while any sum of `senders` of them is exact."""
    spare_bits = 30 - jnp.finfo(dtype).nmant + max(senders - 1, 1).bit_length()
    whole = bits(seed, sender, round_, count).view(np.int32)
    whole >>= min(spare_bits, 31)
    return whole.astype(dtype)


def poison(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    size = math.prod(shape)
    words = np.full(math.ceil(size * dtype.itemsize / 4), POISON, np.uint32)
    return words.view(dtype)[:size].reshape(shape)


def poison_on_device(likes: dict[str, tuple[tuple[int, ...], Any]]) -> dict[str, Any]:
    """In a type of under four bytes, every element is the top of the poison."""
    return {
        name: jnp.full(shape, poison((4,), np.dtype(f"u{dtype.itemsize}"))[-1]).view(dtype)
        for name, (shape, dtype) in likes.items()
    }


def large_words(platform: Platform, devices: int) -> int:
    return platform.large_bytes(devices) // 4
