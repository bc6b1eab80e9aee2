"""The one rule for what is slow."""

import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

K = TypeVar("K")


def shares_of_usual(
    speeds: Mapping[K, float], ends: Callable[[K], Iterable[Hashable]] = lambda part: (part,)
) -> dict[K, float]:
    """Returns each speed as a fraction of the usual one, or nothing if there is only one.

    The usual speed is the upper quartile, as several may be slow. For links it is taken over each
    end's best link, as one slow end slows many links.
    """
    best = {
        end: speeds[part] for part in sorted(speeds, key=speeds.__getitem__) for end in ends(part)
    }
    known = sorted(filter(None, best.values()))
    if len(speeds) < 2 or not known:
        return {}
    return {part: speed / known[3 * len(known) // 4] for part, speed in speeds.items()}


def share_of_speed(suspect: Sequence[float], other: Sequence[float]) -> float:
    """Divides the suspect's best speed by the other's median, so one outlier accuses nobody."""
    return max(suspect) / statistics.median_low(other)
