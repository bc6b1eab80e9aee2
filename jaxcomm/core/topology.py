"""How a check is spread over devices: each function gives the device groups of its tasks."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import pairwise

from jaxcomm.core.task import Devices, Groups, Level, Link, Platform, Timing, link


@dataclass(frozen=True)
class Site:
    """The devices that a run may use."""

    devices: Devices
    platform: Platform
    level: Level = "quick"
    models: Groups = ()  # the devices of each GPU model
    timing: Timing | None = None
    apart: bool = False  # XLA refuses a mesh that holds more than one model
    capabilities: Groups = ()  # the devices of each compute capability

    def spans_capabilities(self, groups: Groups) -> bool:
        held = {device for group in groups for device in group}
        return sum(not held.isdisjoint(alike) for alike in self.capabilities) > 1

    @property
    def like_groups(self) -> Groups:
        groups = (tuple(d for d in self.devices if d in model) for model in self.models)
        return tuple(filter(None, groups)) or (self.devices,)


Spread = Callable[[Site], list[Groups]]


def prime_factors(number: int) -> list[int]:
    for factor in range(2, number + 1):
        if number % factor == 0:
            return [factor, *prime_factors(number // factor)]
    return []


def split_evenly(items: tuple[int, ...], parts: int) -> Groups:
    bounds = [-(-len(items) * part // parts) for part in range(parts + 1)]
    return tuple(items[bounds[part] : bounds[part + 1]] for part in range(parts))


def pair_rounds(devices: Devices) -> list[list[Link]]:
    """Every pair once, in rounds of disjoint pairs, as in a round-robin tournament."""
    seats: list[int | None] = [*devices, *[None] * (len(devices) % 2)]
    rounds = []
    for _ in range(len(seats) - 1):
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        rounds.append([link(a, b) for a, b in facing if a is not None and b is not None])
        seats.insert(1, seats.pop())
    return [pairs for pairs in rounds if pairs]


def each_device(site: Site) -> list[Groups]:
    return [((device,),) for device in site.devices]


def first_or_each_device(site: Site) -> list[Groups]:
    """At the quick level, one device of each model."""
    return (
        [(group[:1],) for group in site.like_groups] if site.level == "quick" else each_device(site)
    )


def every_pair(site: Site) -> list[Groups]:
    return [(pair,) for pairs in pair_rounds(site.devices) for pair in pairs]


def costly_pairs(site: Site) -> list[Groups]:
    """Every pair of GPUs. Virtual devices share one memory, so neighbours are enough."""
    if site.platform == "gpu":
        return every_pair(site)
    return [(pair,) for pair in pairwise(site.devices)]


def one_mesh(site: Site) -> list[Groups]:
    return [(site.devices,)]


def grid(axes: int) -> Spread:
    """One mesh with that many real axes, or two that overlap where the count does not factor."""

    def spread(site: Site) -> list[Groups]:
        total = len(site.devices)
        fitting = [size for size in range(total + 1) if len(prime_factors(size)) >= axes]
        if not fitting or fitting[-1] == total:
            return one_mesh(site)
        return [(site.devices[: fitting[-1]],), (site.devices[-fitting[-1] :],)]

    return spread


def without_first_device(site: Site) -> list[Groups]:
    subgroups = (site.devices[1:], site.devices[1::2])
    return [(group,) for group in subgroups if len(group) > 1]


def stages(number: int) -> Spread:
    return lambda site: [split_evenly(site.devices, number)]


def across_models(site: Site) -> list[Groups]:
    """The largest group of like devices with each other one."""
    first, *others = site.like_groups
    return [(first, other) for other in others]


def process_pairs(site: Site) -> list[Groups]:
    """The quick level has each GPU in a pair, or one pair of virtual devices."""
    if site.level == "full":
        pairs = [pair for pairs in pair_rounds(site.devices) for pair in pairs]
    else:
        # Pairing the two halves crosses between sockets and between models, where links fail most.
        near, far = split_evenly(site.devices, 2)
        pairs = [link(a, far[n % len(far)]) for n, a in enumerate(near)]
        pairs = pairs if site.platform == "gpu" else pairs[:1]
    return [((a,), (b,)) for a, b in pairs]


def every_process_pair(site: Site) -> list[Groups]:
    return process_pairs(replace(site, level="full"))


def two_meshes(site: Site) -> list[Groups]:
    """The groups of like GPUs on a mixed box, and otherwise two halves."""
    return across_models(site) or [split_evenly(site.devices, 2)]


def unequal_meshes(site: Site) -> list[Groups]:
    """At the full level, also a small mesh with a large one, both of one model."""
    alike = max(site.like_groups, key=len)
    small = max(len(alike) // 4, 1)
    unequal = [(alike[:small], alike[small:])] if site.level == "full" and len(alike) > 1 else []
    return list(dict.fromkeys(two_meshes(site) + unequal))


def many_processes(site: Site) -> list[Groups]:
    """A process for each GPU. Virtual devices share at most four, as each costs memory."""
    most = len(site.devices) if site.platform == "gpu" else 4
    return [split_evenly(site.devices, min(len(site.devices), most))]


def avoiding(devices: Devices, bad_parts: Collection[Devices]) -> list[Devices]:
    """Large subsets that hold no bad part whole. Together they hold every usable device."""
    parts = [set(part) for part in bad_parts]
    subsets: list[Devices] = []
    for first in devices:
        if {first} in parts or any(first in subset for subset in subsets):
            continue
        chosen = {first}
        for device in devices:
            if not any(part <= chosen | {device} for part in parts):
                chosen.add(device)
        subsets.append(tuple(device for device in devices if device in chosen))
    return subsets
