"""How a check is spread over devices: each function gives the device groups of its tasks."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import pairwise

from jaxcomm.core.platforms import Platform
from jaxcomm.core.task import Devices, Groups, Level, Link, Timing, link


@dataclass(frozen=True)
class Topology:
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


DevicePlan = Callable[[Topology], list[Groups]]


def prime_factors(number: int) -> list[int]:
    for factor in range(2, number + 1):
        if number % factor == 0:
            return [factor, *prime_factors(number // factor)]
    return []


def split_evenly(items: tuple[int, ...], parts: int) -> Groups:
    bounds = [-(-len(items) * part // parts) for part in range(parts + 1)]
    return tuple(items[bounds[part] : bounds[part + 1]] for part in range(parts))


def pair_rounds(devices: Devices) -> list[list[Link]]:
    """Returns every pair once, in rounds of disjoint pairs, as in a round-robin tournament."""
    circle: list[int | None] = [*devices, *[None] * (len(devices) % 2)]
    rounds = []
    for _ in range(len(circle) - 1):
        facing = zip(circle[: len(circle) // 2], reversed(circle), strict=False)
        rounds.append([link(a, b) for a, b in facing if a is not None and b is not None])
        circle.insert(1, circle.pop())
    return [pairs for pairs in rounds if pairs]


def each_device(topology: Topology) -> list[Groups]:
    return [((device,),) for device in topology.devices]


def each_model(topology: Topology) -> list[Groups]:
    return [(group,) for group in topology.like_groups]


def first_or_each_device(topology: Topology) -> list[Groups]:
    """Picks one device of each model at the quick level, and every device at the full level."""
    return (
        [(group[:1],) for group in topology.like_groups]
        if topology.level == "quick"
        else each_device(topology)
    )


def every_pair(topology: Topology) -> list[Groups]:
    return [(pair,) for pairs in pair_rounds(topology.devices) for pair in pairs]


def like_pairs(topology: Topology) -> list[Groups]:
    """Picks the pairs that one process can compile for: those of one compute capability."""
    return [pair for pair in costly_pairs(topology) if not topology.spans_capabilities(pair)]


def costly_pairs(topology: Topology) -> list[Groups]:
    """Picks every pair of GPUs. Virtual devices share one memory, so neighbours are enough."""
    if not topology.platform.virtual:
        return every_pair(topology)
    return [(pair,) for pair in pairwise(topology.devices)]


def one_mesh(topology: Topology) -> list[Groups]:
    return [(topology.devices,)]


def grid(axes: int) -> DevicePlan:
    """Plans one mesh with `axes` axes above size 1, or two overlapping ones if none fits all."""

    def device_plan(topology: Topology) -> list[Groups]:
        total = len(topology.devices)
        fitting = [size for size in range(total + 1) if len(prime_factors(size)) >= axes]
        if not fitting or fitting[-1] == total:
            return one_mesh(topology)
        return [(topology.devices[: fitting[-1]],), (topology.devices[-fitting[-1] :],)]

    return device_plan


def without_first_device(topology: Topology) -> list[Groups]:
    subgroups = (topology.devices[1:], topology.devices[1::2])
    return [(group,) for group in subgroups if len(group) > 1]


def stages(number: int) -> DevicePlan:
    return lambda topology: [split_evenly(topology.devices, number)]


def across_models(topology: Topology) -> list[Groups]:
    """Pairs the largest group of same-model devices with each of the other groups."""
    first, *others = topology.like_groups
    return [(first, other) for other in others]


def by_capability(topology: Topology) -> list[Groups]:
    """Gives a process to each compute capability, if there are several models."""
    groups = (tuple(d for d in topology.devices if d in alike) for alike in topology.capabilities)
    return [tuple(filter(None, groups)) or (topology.devices,)] if topology.like_groups[1:] else []


def process_pairs(topology: Topology) -> list[Groups]:
    """Picks all pairs or, at the quick level, enough to cover each GPU, or one virtual pair."""
    if topology.level == "full":
        pairs = [pair for pairs in pair_rounds(topology.devices) for pair in pairs]
    else:
        # Pairing the two halves crosses between sockets and between models, where links fail most.
        near, far = split_evenly(topology.devices, 2)
        pairs = [link(a, far[n % len(far)]) for n, a in enumerate(near)]
        pairs = pairs[:1] if topology.platform.virtual else pairs
    return [((a,), (b,)) for a, b in pairs]


def every_process_pair(topology: Topology) -> list[Groups]:
    return process_pairs(replace(topology, level="full"))


def two_meshes(topology: Topology) -> list[Groups]:
    """Pairs the groups of GPU models on a mixed machine, and otherwise the two halves."""
    return across_models(topology) or [split_evenly(topology.devices, 2)]


def equal_meshes(topology: Topology) -> list[Groups]:
    half = len(topology.devices) // 2
    return [(topology.devices[:half], topology.devices[-half:])]


def process_stages(topology: Topology) -> list[Groups]:
    """Extends `two_meshes` with three and four stages of one model."""
    alike = max(topology.like_groups, key=len)
    return two_meshes(topology) + [split_evenly(alike, n) for n in (3, 4) if n <= len(alike)]


def unequal_meshes(topology: Topology) -> list[Groups]:
    """Extends `two_meshes` at the full level with a small and a large mesh of one model."""
    alike = max(topology.like_groups, key=len)
    small = max(len(alike) // 4, 1)
    unequal = (
        [(alike[:small], alike[small:])] if topology.level == "full" and len(alike) > 1 else []
    )
    return list(dict.fromkeys(two_meshes(topology) + unequal))


def many_processes(topology: Topology) -> list[Groups]:
    """Gives each GPU its own process. Virtual devices are divided among a few."""
    most = topology.platform.most_processes or len(topology.devices)
    return [split_evenly(topology.devices, min(len(topology.devices), most))]


def avoiding(devices: Devices, bad_parts: Collection[Devices]) -> list[Devices]:
    """Returns large subsets that contain no whole bad part, and cover all usable devices."""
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
