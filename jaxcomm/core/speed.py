"""The one rule for what is slow."""

import statistics
from collections.abc import Mapping, Sequence
from typing import TypeVar

K = TypeVar("K")


def shares_of_usual(speeds: Mapping[K, float]) -> dict[K, float]:
    """Each device's speed against the upper quartile of the others, as several may be slow."""
    shares = {}
    for device, speed in speeds.items():
        if others := [each for other, each in speeds.items() if other != device and each]:
            shares[device] = speed / sorted(others)[3 * len(others) // 4]
    return shares


def share_of_speed(suspect: Sequence[float], other: Sequence[float]) -> float:
    """The suspect's best run against the other's median, so that one lucky run accuses nobody."""
    return max(suspect) / statistics.median_low(other)
