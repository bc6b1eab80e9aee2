"""Plans how an array moves between meshes. It is pure, so every process makes the same plan."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from jaxcomm.core.task import Devices

Box = tuple[tuple[int, int], ...]  # the start and the stop in each dimension


@dataclass(frozen=True)
class Placement:
    """A sharding that needs no JAX device, as the other process's devices are out of reach."""

    devices: Devices  # in mesh order
    axes: dict[str, int]
    spec: tuple[str | tuple[str, ...] | None, ...]  # as in a PartitionSpec, for every dimension

    def parts(self) -> tuple[int, ...]:
        return tuple(math.prod(self.axes[name] for name in names) for names in self._names())

    def scattered(self) -> "Placement":
        """Returns the placement in which replicas share out the last dimension instead."""
        *others, last = self._names()
        unused = (name for name in self.axes if not any(name in names for names in self._names()))
        return replace(self, spec=tuple(names or None for names in (*others, (*last, *unused))))

    def boxes(self, shape: tuple[int, ...]) -> dict[int, Box]:
        if any(size % parts for size, parts in zip(shape, self.parts(), strict=True)):
            raise ValueError(f"{shape} does not divide into {self.parts()} parts")
        points = product(*map(range, self.axes.values()))
        return {
            device: tuple(self._spans(dict(zip(self.axes, point, strict=True)), shape))
            for device, point in zip(self.devices, points, strict=True)
        }

    def _names(self) -> list[tuple[str, ...]]:
        return [(entry,) if isinstance(entry, str) else entry or () for entry in self.spec]

    def _spans(self, point: dict[str, int], shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
        for size, names in zip(shape, self._names(), strict=True):
            start = 0
            for name in names:
                size //= self.axes[name]
                start += point[name] * size
            yield (start, start + size)


@dataclass(frozen=True)
class Transfer:
    tile: Box
    sender: int
    receivers: Devices  # several only in a broadcast


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def plan(source: dict[int, Box], target: dict[int, Box], broadcast: bool) -> list[list[Transfer]]:
    """Returns rounds of transfers. In a round all tiles have one shape, and no device repeats.

    Every process goes through the rounds in this order, so the earliest unfinished round always
    has all its devices: the schedule cannot deadlock.
    """
    load: Counter[int] = Counter()
    rounds: list[tuple[list[Transfer], set[int]]] = []
    for (held, holders), (wanted, takers) in product(_by_box(source), _by_box(target)):
        tile = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(held, wanted, strict=True))
        if any(start >= stop for start, stop in tile):
            continue
        for receivers in [takers] if broadcast else [(taker,) for taker in takers]:
            sender = min(holders, key=load.__getitem__)
            load[sender] += math.prod(shape_of(tile))
            _add(rounds, Transfer(tile, sender, receivers))
    return [transfers for transfers, _ in rounds]


def _by_box(boxes: dict[int, Box]) -> list[tuple[Box, Devices]]:
    replicas: dict[Box, Devices] = {}
    for device, box in boxes.items():
        replicas[box] = (*replicas.get(box, ()), device)
    return list(replicas.items())


def _add(rounds: list[tuple[list[Transfer], set[int]]], transfer: Transfer) -> None:
    devices, shape = {transfer.sender, *transfer.receivers}, shape_of(transfer.tile)
    for transfers, busy in rounds:
        if busy.isdisjoint(devices) and shape_of(transfers[0].tile) == shape:
            transfers.append(transfer)
            busy |= devices
            return
    rounds.append(([transfer], devices))
