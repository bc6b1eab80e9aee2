"""The one rule for what is slow."""

import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

K = TypeVar("K")


def shares_of_usual(
    speeds: Mapping[K, float], ends: Callable[[K], Iterable[Hashable]] = lambda part: (part,)
) -> dict[K, float]:
    """Compares the speeds of like devices, nodes or links. One alone has nothing to go by.

    The usual speed is the upper quartile, as several may be slow. For links it is taken over each
    end's best link, as one slow end has a part in many.
    """
    best = {
        end: speeds[part] for part in sorted(speeds, key=speeds.__getitem__) for end in ends(part)
    }
    known = sorted(filter(None, best.values()))
    if len(speeds) < 2 or not known:
        return {}
    return {part: speed / known[3 * len(known) // 4] for part, speed in speeds.items()}


def share_of_speed(suspect: Sequence[float], other: Sequence[float]) -> float:
    """The suspect's best run against the other's median, so that one lucky run accuses nobody."""
    return max(suspect) / statistics.median_low(other)
