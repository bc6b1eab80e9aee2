"""Data to move between devices. It tells zeros, stale data and misrouted data apart."""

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


def addends(seed: int, sender: int, round_: int, words: int, senders: int) -> Array:
    """Returns float32 integers as large as possible while any sum of `senders` of them is exact."""
    spare_bits = 7 + max(senders - 1, 1).bit_length()
    whole = bits(seed, sender, round_, words).view(np.int32)
    whole >>= spare_bits
    return whole.astype(np.float32)


def poison(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    return np.full(shape, POISON, np.uint32).view(dtype)


def large_words(platform: Platform, devices: int) -> int:
    return platform.large_bytes(devices) // 4
