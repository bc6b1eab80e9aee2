"""Works out the culprit of each failure, from the observations alone.

A part is accused only against a control: another part that did the same work right. Without
one, a bug in the software would look the same, so the parts involved are only suspects.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Literal

from jaxcomm.core import catalog, causes
from jaxcomm.core.events import Comparison
from jaxcomm.core.task import Devices, Groups
from jaxcomm.diagnosis.observations import Observation, grouped

Basis = Literal[
    "alone",  # the device fails by itself
    "all-its-links",  # every pair that holds the device fails
    "follows-card",  # the wrong values stay on the device when the mesh is rotated
    "link",  # the pair fails, and both its ends work with others
    "link-class",  # all links between some groups of devices fail, and none within them
    "every-link",  # all pairs fail, and no device fails alone
    "follows-place",  # the wrong values stay at their place in the mesh
    "undecided",
    "no-device",  # it failed where no device was at work
]
# With two, the device cannot be told from two bad links.
_LINKS_TO_ACCUSE_A_DEVICE = 3
_FAILURES_OF_A_FLAKY_LINK = 3
_MOST_COMPARED = 32
# Fewer could be two separate faults, or one device.
_FEWEST_LINKS = 4


@dataclass(frozen=True)
class Attribution:
    """Failures that share a cause, with the devices or links that are accused or suspected."""

    cause: str
    basis: Basis
    failures: tuple[Observation, ...]  # all that it explains, the most telling first
    culprits: tuple[Devices, ...] = ()  # devices as 1-tuples, links as pairs
    suspects: tuple[Devices, ...] = ()

    @property
    def blames_a_card(self) -> bool:
        """As opposed to its links."""
        return self.basis in ("alone", "follows-card")

    @property
    def is_settled(self) -> bool:
        """Whether more experiments could add nothing."""
        return self.basis not in ("undecided", "every-link")


def blame(
    observations: Sequence[Observation], device_count: int, rotated: bool = True, alike: Groups = ()
) -> list[Attribution]:
    """Without `rotated`, no conclusion is drawn from where in a mesh the wrong values lie.

    `alike` groups the devices that run the same machine code, if not all do.
    """

    def inquire(failures: Iterable[Observation]) -> list[Attribution]:
        return [
            attribution
            for cause, of_cause in grouped(failures, lambda s: str(s.cause)).items()
            for attribution in _Attributor(
                cause, of_cause, observations, device_count, alike
            ).attributions(rotated)
        ]

    attributions = []
    others = [s for s in observations if s.cause and not causes.of(s.cause).dead_card]
    for attribution in inquire(s for s in observations if causes.of(s.cause).dead_card):
        dead = {part[0] for part in attribution.culprits if len(part) == 1}
        stalled = [s for s in others if causes.of(s.cause).stall and not dead.isdisjoint(s.devices)]
        others = [failure for failure in others if failure not in stalled]
        attributions.append(replace(attribution, failures=(*attribution.failures, *stalled)))
    return attributions + inquire(others)


class _Attributor:
    """Explains the failures of one cause, with the most direct evidence first."""

    def __init__(
        self,
        cause: str,
        failures: list[Observation],
        everything: Sequence[Observation],
        devices: int,
        alike: Groups,
    ) -> None:
        self._cause, self._device_count, self._alike = cause, devices, alike
        self._all = sorted(failures, key=lambda s: (len(s.devices), s.task.purpose != "check"))
        self._open = [failure for failure in self._all if failure.devices]
        passes = grouped((s for s in everything if not s.cause), lambda s: s.work)
        self._passed = defaultdict(set, {w: {s.part for s in ss} for w, ss in passes.items()})
        self._failed = {(s.work, s.part) for s in everything if s.cause}

    def attributions(self, rotated: bool) -> Iterator[Attribution]:
        rules = (
            self._bad_alone,
            self._bad_with_all,
            self._bad_links,
            *[self._by_rotation] * rotated,
        )
        for rule in rules:
            for attribution in dict.fromkeys(rule()):
                if explained := self._explained_by(attribution):
                    closed = set(explained)
                    self._open = [failure for failure in self._open if failure not in closed]
                    yield replace(attribution, failures=explained)
        if self._open:
            basis: Basis = "every-link" if self._all_links_fail() else "undecided"
            yield Attribution(self._cause, basis, tuple(self._open), suspects=self._suspects())
        if elsewhere := tuple(failure for failure in self._all if not failure.devices):
            yield Attribution(self._cause, "no-device", elsewhere)

    def _explained_by(self, attribution: Attribution) -> tuple[Observation, ...]:
        """The open failures that hold a culprit, or that the attribution itself lists."""
        culprits, listed = [set(part) for part in attribution.culprits], set(attribution.failures)
        return tuple(
            failure
            for failure in self._open
            if failure in listed or any(c <= set(failure.devices) for c in culprits)
        )

    def _controls(self, work: tuple[str, int, int]) -> set[Devices]:
        """The parts that did this work right every time."""
        return {part for part in self._passed[work] if (work, part) not in self._failed}

    def _firm(self, size: int) -> list[Observation]:
        """Failures of parts of this size. One hang or crash is not enough to accuse a part."""
        sized = [failure for failure in self._open if len(failure.devices) == size]
        if not causes.of(self._cause).stall:
            return sized
        holding: dict[int, set[Observation]] = defaultdict(set)
        for failure in self._all:
            for device in failure.devices:
                holding[device].add(failure)
        return [f for f in sized if len(set.intersection(*map(holding.__getitem__, f.devices))) > 1]

    def _bad_alone(self) -> Iterator[Attribution]:
        for failure in self._firm(1):
            # A sole device has no control, but data that it merely stores involves no compiler.
            stored = (
                isinstance(failure.evidence, Comparison) and failure.evidence.method == "bitwise"
            )
            controls = self._controls(failure.work)
            # A bug in the compiler may spoil the code for one capability only.
            if self._alike and not stored and not causes.of(self._cause).dead_card:
                twins = next((g for g in self._alike if failure.devices[0] in g), ())
                controls = {part for part in controls if part[0] in twins}
            if controls or (stored and self._device_count == 1):
                yield Attribution(self._cause, "alone", (), (failure.part,))

    def _bad_with_all(self) -> Iterator[Attribution]:
        pairs = (failure for failure in self._open if len(failure.devices) == 2)
        for work, failures in grouped(pairs, lambda failure: failure.work).items():
            if cleared := {end for pair in self._controls(work) for end in pair}:
                bad = {failure.part for failure in failures}
                for device in sorted({end for pair in bad for end in pair} - cleared):
                    if sum(device in pair for pair in bad) >= _LINKS_TO_ACCUSE_A_DEVICE:
                        yield Attribution(self._cause, "all-its-links", (), ((device,),))

    def _bad_links(self) -> Iterator[Attribution]:
        links: dict[Devices, None] = {}
        for work, failures in grouped(self._firm(2), lambda failure: failure.work).items():
            cleared = {end for pair in self._controls(work) for end in pair}
            by_pair = grouped(failures, lambda failure: failure.part)
            flaky = sorted({f.part for f in self._open if f.work == work} & self._passed[work])
            for pair, seen in by_pair.items():
                # A device that fails now and then shows as flaky links that share it.
                near_flaky = [other for other in flaky if not set(other).isdisjoint(pair)]
                if near_flaky and (near_flaky != [pair] or len(seen) < _FAILURES_OF_A_FLAKY_LINK):
                    continue
                if cleared >= set(pair) or self._is_sole_link_at_fault(seen[0]):
                    links[pair] = None
        if link_sides(list(links)):
            yield Attribution(self._cause, "link-class", (), tuple(sorted(links)))
        else:
            yield from (Attribution(self._cause, "link", (), (pair,)) for pair in links)

    def _all_links_fail(self) -> bool:
        pairs = grouped((f for f in self._open if len(f.devices) == 2), lambda f: f.work)
        return len(self._open[0].devices) == 2 and any(
            not self._passed[work]
            and len({end for f in failures for end in f.devices}) == self._device_count > 2
            for work, failures in pairs.items()
        )

    def _is_sole_link_at_fault(self, failure: Observation) -> bool:
        """Two devices have no other link for a control. A plain copy involves no compiler."""
        check = catalog.BY_ID[failure.task.check]
        alone = (parts for work, parts in self._passed.items() if work[2] == 1)
        return (
            self._device_count == 2
            and check.moves_only
            # Between processes, a hang may as well lie in how they find each other.
            and (self._cause == "wrong-result" or (self._cause == "hang" and not check.between))
            and set().union(*alone) >= {(end,) for end in failure.part}
        )

    def _by_rotation(self) -> Iterator[Attribution]:
        if self._cause != "wrong-result":
            return
        for work, failures in grouped(self._open, lambda failure: failure.work).items():
            for first, second in combinations(failures[:_MOST_COMPARED], 2):
                if any(a == b for a, b in zip(first.devices, second.devices, strict=True)):
                    continue
                if _follows_card(first, second):
                    yield Attribution(self._cause, "follows-card", (), (first.wrong_devices,))
                    break
                if _follows_place(first, second) and self._may_be_the_compiler(work):
                    same_check = tuple(f for f in self._open if f.task.check == work[0])
                    yield Attribution("compiler-bug", "follows-place", same_check)
                    break

    def _may_be_the_compiler(self, work: tuple[str, int, int]) -> bool:
        """Links that all fail alike would also stay in place, so plain transfers must work."""
        check = catalog.BY_ID[work[0]]
        if check.moves_only or check.between or self._passed[work]:
            return False
        probes = [(probe, 2, 2) for probe in (*catalog.LINK_PROBES, catalog.NCCL_PROBE)]
        broken = {failure.work for failure in self._open}
        cleared = all(self._passed[probe] for probe in probes[:-1]) and broken.isdisjoint(probes)
        return work[2] == 1 or cleared

    def _suspects(self) -> tuple[Devices, ...]:
        """The parts that the smallest open failures have in common, or else all that they hold."""
        smallest = [f for f in self._open if len(f.devices) == len(self._open[0].devices)]
        held = [set(failure.devices) for failure in smallest]
        devices = set.intersection(*held) or set.union(*held)
        links = sorted({failure.part for failure in smallest if len(failure.part) == 2})
        return (*((device,) for device in sorted(devices)), *links)


def _follows_card(first: Observation, second: Observation) -> bool:
    on_one_device = len(first.wrong_devices) == 1 < len(first.devices)
    return (
        on_one_device and first.part == second.part and first.wrong_devices == second.wrong_devices
    )


def _follows_place(first: Observation, second: Observation) -> bool:
    def places(observation: Observation) -> dict[int, Any]:
        assert isinstance(observation.evidence, Comparison)
        wrong = observation.evidence.mismatches
        return {observation.devices.index(m.device): (m.leaf, m.index, m.got) for m in wrong}

    here, there = places(first), places(second)
    # Where every device is wrong, a bad card may have spread it; then the values would differ.
    return here == there or (here.keys() == there.keys() and len(here) < len(first.devices))


def link_sides(links: Sequence[Devices]) -> list[Devices] | None:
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
