"""Tells a whole class of bad links from links that are bad each for itself."""

from collections.abc import Sequence

from jaxcomm.core.task import Devices

# Fewer could be two separate faults, or one device.
_FEWEST_LINKS = 4


def sides(links: Sequence[Devices]) -> list[Devices] | None:
    """The groups of devices between which these are all the links, as across a socket or switch."""
    bad = set(links)
    ends = sorted({end for pair in bad for end in pair})
    cut_off: dict[int, set[int]] = {end: set() for end in ends}
    for a, b in bad:
        cut_off[a].add(b)
        cut_off[b].add(a)
    groups: dict[frozenset[int], Devices] = {}
    for end, others in cut_off.items():
        groups[frozenset(others)] = (*groups.get(frozenset(others), ()), end)
    # Each group must be cut off from all that is not in it.
    complete = all(len(group) + len(others) == len(ends) for others, group in groups.items())
    return sorted(groups.values()) if len(bad) >= _FEWEST_LINKS and complete else None
