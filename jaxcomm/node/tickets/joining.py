"""Joins the outputs in one file, card by card."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxcomm.core.node import CUT, Driver, Gpu, GpuPair
from jaxcomm.node.tickets.reading import SEVERAL_NODES, Reading

MAX_GPUS = 256
_TOO_MANY = f"it lists more than {MAX_GPUS} GPUs, so it is not of one node"
_IDENTITIES = ("uuid", "pci_address", "index")
# A fault that one output shows is not undone by another. Of the other facts, the last counts.
_FAULTS = (
    "ecc_uncorrected",
    "ecc_uncorrected_lifetime",
    "remapped_uncorrectable",
    "remap_pending",
    "remap_failed",
    "retirement_pending",
    "beyond_repair",
    "reset_required",
)
_UNSAID = vars(Gpu())


def join(readings: Sequence[Reading], lost: Sequence[Gpu]) -> Reading:
    """Joins the readings, starting with those that number their cards and doubtful ones last."""
    cards, driver = _Cards(), Driver("ok")
    pairs: dict[tuple[int, int], GpuPair] = {}
    notes: dict[str, None] = {}
    for reading in sorted(readings, key=_precedence):
        if len(reading.gpus) > MAX_GPUS:
            raise ValueError(_TOO_MANY)
        gpus = _without_masked(reading.gpus)
        try:
            joined, places = _driver(driver, reading.driver), cards.places(gpus, reading)
        except ValueError:
            if reading.doubtful:
                continue
            raise
        driver = joined
        for gpu, place in zip(gpus, places, strict=True):
            cards.add(gpu, place)
        pairs.update((pair.indices, pair) for pair in reading.pairs)
        notes.update(dict.fromkeys(reading.notes))
    for gpu in lost:
        place = cards.find(gpu)
        if place is None and gpu.index is None and _is_whole_without_addresses(cards.gpus):
            notes["The GPU that cannot be reached may be one of those that are listed."] = None
        cards.add(gpu, place if place is not None and _may_be(cards.gpus[place], gpu) else None)
    if cards.guessed:
        notes["An output does not say which cards it is about; they were taken in order."] = None
    counting = [reading for reading in readings if reading.driver.cards]
    return Reading(
        _in_order(cards.gpus),
        driver,
        tuple(pairs.values()),
        chosen=bool(counting) and all(reading.chosen for reading in counting),
        whole=any(reading.whole and not reading.chosen for reading in counting),
        open_ended=driver.cards is None and _is_open_ended(readings),
        notes=tuple(notes),
    )


def _is_open_ended(readings: Sequence[Reading]) -> bool:
    """Returns whether the output with the most cards is cut off."""
    lists = [reading for reading in readings if reading.gpus and not reading.chosen]
    longest = max(lists, key=lambda each: (len(each.gpus), not each.open_ended), default=None)
    return bool(longest and longest.open_ended)


def _precedence(reading: Reading) -> tuple[bool, bool, int]:
    unnumbered = any(gpu.index is None for gpu in reading.gpus)
    return reading.doubtful, unnumbered, -len(reading.gpus)


def _is_whole_without_addresses(gpus: Sequence[Gpu]) -> bool:
    """Returns whether the list has no addresses and no gap, which a lost card would leave."""
    return bool(gpus) and {g.index for g in gpus if not g.pci_address} == set(range(len(gpus)))


class _Cards:
    def __init__(self) -> None:
        self.gpus: list[Gpu] = []
        self.guessed = False
        self._places: dict[tuple[str, object], int] = {}

    def find(self, gpu: Gpu) -> int | None:
        """Finds a known card, trying the index last, since a container renumbers its cards."""
        keys = ((name, getattr(gpu, name)) for name in _IDENTITIES)
        return next((self._places[key] for key in keys if key in self._places), None)

    def places(self, gpus: Sequence[Gpu], reading: Reading) -> list[int | None]:
        """Returns the position of each card of one output among the known cards, or None if new."""
        places = [self.find(gpu) for gpu in gpus]
        strays = [n for n, gpu in enumerate(gpus) if places[n] is None and gpu.index is None]
        free = sorted(set(range(len(self.gpus))).difference(places)) if strays else []
        for n in strays:
            if (
                place := next((p for p in free if _may_be(self.gpus[p], gpus[n])), None)
            ) is not None:
                places[n] = place
                free.remove(place)
                self.guessed |= len(gpus) < len(self.gpus)
        # Each has a card that the other lacks, so both must be parts of a larger node.
        has_room = len(self.gpus) + places.count(None) <= (reading.driver.cards or 0)
        if free and None in places and not (has_room or reading.chosen):
            raise ValueError(SEVERAL_NODES)
        found = [(p, gpu) for p, gpu in zip(places, gpus, strict=True) if p is not None]
        if len(dict(found)) < len(found) or not all(_may_be(self.gpus[p], g) for p, g in found):
            raise ValueError(SEVERAL_NODES)
        return places

    def add(self, gpu: Gpu, place: int | None) -> None:
        if place is not None:
            self.gpus[place] = _merged(self.gpus[place], gpu)
        elif (place := len(self.gpus)) < MAX_GPUS:
            self.gpus.append(gpu)
        else:
            raise ValueError(_TOO_MANY)
        for name in _IDENTITIES:
            if (value := getattr(self.gpus[place], name)) is not None:
                self._places.setdefault((name, value), place)


def _without_masked(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Drops a UUID or address that two cards of one output share, since it must be masked."""
    for name in ("uuid", "pci_address"):
        uses = Counter(getattr(gpu, name) for gpu in gpus)
        unknown: dict[str, Any] = {name: None}
        shared = {value for value, times in uses.items() if value and times > 1}
        gpus = [replace(gpu, **unknown) if getattr(gpu, name) in shared else gpu for gpu in gpus]
    return list(gpus)


def _starts_alike(one: str | None, other: str | None) -> bool:
    return not (one and other) or one.startswith(other) or other.startswith(one)


def _fullness(name: str) -> tuple[bool, int, bool]:
    return name != Gpu.name, len(name.removesuffix(CUT)), not name.endswith(CUT)


def _may_be(one: Gpu, other: Gpu) -> bool:
    short, long = sorted((one.name, other.name), key=_fullness)
    is_its_start = short.endswith(CUT) and long.startswith(short.removesuffix(CUT))
    return (
        (short == long or is_its_start or Gpu.name in (short, long))
        and _starts_alike(one.uuid, other.uuid)
        and _starts_alike(one.pci_address, other.pci_address)
    )


def _merged(old: Gpu, new: Gpu) -> Gpu:
    if old == new:
        return old
    facts = vars(old) | {name: fact for name, fact in vars(new).items() if fact != _UNSAID[name]}
    for name in _FAULTS:
        if (getattr(old, name) or 0) > (facts[name] or 0):
            facts[name] = getattr(old, name)
    for name in ("slowdowns", "failed_readings"):
        if getattr(old, name):
            facts[name] = tuple(dict.fromkeys(getattr(old, name) + facts[name]))[:100]
    facts["name"] = max(old.name, new.name, key=_fullness)
    facts["uuid"] = max(old.uuid or "", new.uuid or "", key=len) or None
    facts["index"] = new.index if old.index is None else old.index
    if any(part.uuid for part in old.mig_slices):
        facts["mig_slices"] = old.mig_slices
    # An idle card slows its link, so a link is judged by the load of the same moment.
    for gpu in (old, new):
        if gpu.pcie_generation or gpu.pcie_width:
            facts["utilization"] = gpu.utilization
    return Gpu(**facts)


def _driver(old: Driver, new: Driver) -> Driver:
    if old.version and new.version and not _starts_alike(f"{old.version}.", f"{new.version}."):
        versions = f"{old.version} and {new.version}"
        raise ValueError(f"it holds the output of several nodes, or of two drivers: {versions}")
    return replace(
        old,
        version=old.version or new.version,
        cuda_version=old.cuda_version or new.cuda_version,
        cards=max((n for n in (old.cards, new.cards) if n is not None), default=None),
    )


def _in_order(gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """Sorts the cards by index, giving the missing indices to cards that have none."""
    if all(gpu.pci_address for gpu in gpus) and any(gpu.lost for gpu in gpus):
        gpus = sorted(gpus, key=lambda gpu: gpu.pci_address or "")
    taken: set[int | None] = {None}
    firsts = []
    for gpu in gpus:
        firsts.append(replace(gpu, index=None) if gpu.index in taken else gpu)
        taken.add(gpu.index)
    free = (index for index in itertools.count() if index not in taken)
    numbered = (replace(gpu, index=next(free)) if gpu.index is None else gpu for gpu in firsts)
    return tuple(sorted(numbered, key=lambda gpu: gpu.index or 0))
