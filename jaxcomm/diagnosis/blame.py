"""Works out the culprit of each failure, from the observations alone.

A part (a device or link) is blamed only if a control, another part, did the same work right.
Without one, a software bug would look the same, so the parts involved are only suspects.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Literal

from jaxcomm.core import catalog, causes
from jaxcomm.core.events import Breakdown, Comparison, Mismatch
from jaxcomm.core.task import Devices, Groups
from jaxcomm.diagnosis.counts import DECIDED, Counts
from jaxcomm.diagnosis.observations import Observation, Work, grouped

Basis = Literal[
    "lost",  # the driver says that the card has gone
    "alone",  # the device fails by itself
    "all-its-links",  # every pair that includes the device fails
    "follows-card",  # the wrong values stay on the device when the mesh is rotated
    "link",  # the pair fails, and both its ends work with others
    "link-class",  # all links between some groups of devices fail, and none within them
    "counts",  # the failures are intermittent, and statistically tied to this part
    "every-link",  # all pairs fail, and no device fails alone
    "follows-place",  # the wrong values stay at their mesh position when the mesh is rotated
    "both-clients",  # a bare collective is wrong through XLA and CuPy, and keeps its place
    "two-way",  # NCCL fails on every pair when messages cross, and on none when they take turns
    "undecided",
    "no-device",  # it failed where no device was at work
]
# With only two failing links, a bad device cannot be told from two bad links.
_LINKS_TO_ACCUSE_A_DEVICE = 3
# Fewer cards might share a flaw, and be wrong in the very same way.
_DEVICES_TO_ACCUSE_THE_COMPILER = 3
_MOST_COMPARED = 32
_COPIES: Work = (catalog.LINK_PROBES[0], 2, 2)
_ONE_WAY: Work = (catalog.P2P_PAIRS, 2, 2)
_TWO_WAY: Work = (catalog.TWO_WAY, 2, 2)
# Fewer failing links could be two separate faults, or one bad device.
_FEWEST_LINKS = 4
# Any bad card can turn a result into one of these, from any position in the mesh.
_VALUES_THAT_ABSORB = frozenset({"nan", "inf", "-inf", "0", "-0", "0x00000000"})


@dataclass(frozen=True)
class Attribution:
    """Failures that share a cause, with the devices or links that are accused or suspected."""

    cause: str
    basis: Basis
    failures: tuple[Observation, ...]  # all that it explains, the most informative first
    culprits: tuple[Devices, ...] = ()  # devices as 1-tuples, links as pairs
    suspects: tuple[Devices, ...] = ()
    comes_and_goes: bool = False  # the same attempt has both failed and passed
    tentative: bool = False  # the culprit has failed too seldom for the counts to decide

    @property
    def blames_a_card(self) -> bool:
        """Returns whether the device itself is at fault, as opposed to its links."""
        return self.basis in ("lost", "alone", "follows-card")

    @property
    def is_settled(self) -> bool:
        """Returns whether more experiments could add nothing."""
        return self.basis not in ("undecided", "every-link")

    @property
    def needs_counts(self) -> bool:
        """Returns whether repeating experiments could name a culprit, or clear one."""
        return self.comes_and_goes and (self.tentative or not self.is_settled)


def blame(
    observations: Sequence[Observation], device_count: int, rotated: bool = True, alike: Groups = ()
) -> list[Attribution]:
    """Attributes all failures. Only with `rotated` does the mesh position of wrong values count.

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
    return attributions + _with_one_compiler_bug(inquire(others))


def _with_one_compiler_bug(attributions: list[Attribution]) -> list[Attribution]:
    """The compiler is one culprit, however many checks it breaks."""
    bugs = [each for each in attributions if each.basis == "follows-place"]
    failures = tuple(failure for each in bugs for failure in each.failures)
    joined = [replace(bugs[0], failures=failures)] if bugs else []
    return [*(each for each in attributions if each.basis != "follows-place"), *joined]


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
        self._passes = [observation for observation in everything if not observation.cause]
        passes, passed = grouped(self._passes, lambda s: s.work), {s.attempt for s in self._passes}
        self._flaky = {failure for failure in self._open if failure.attempt in passed}
        self._passed = defaultdict(set, {w: {s.part for s in ss} for w, ss in passes.items()})
        self._failed = {(s.work, s.part) for s in everything if s.cause}

    def attributions(self, rotated: bool) -> Iterator[Attribution]:
        rules = (
            self._lost,
            self._bad_alone,
            self._by_two_way,
            self._bad_with_all,
            self._bad_links,
            self._by_counts,
            *[self._by_nccl, self._by_rotation] * rotated,
        )
        for rule in rules:
            for attribution in dict.fromkeys(rule()):
                if self._may_be_a_cell(attribution):
                    continue
                if explained := self._explained_by(attribution):
                    closed = set(explained)
                    self._open = [failure for failure in self._open if failure not in closed]
                    yield self._with(attribution, explained)
        if self._open:
            basis: Basis = "every-link" if self._all_links_fail() else "undecided"
            undecided = Attribution(self._cause, basis, (), suspects=self._suspects())
            yield self._with(undecided, tuple(self._open))
        if elsewhere := tuple(failure for failure in self._all if not failure.devices):
            yield Attribution(self._cause, "no-device", elsewhere)

    def _with(self, attribution: Attribution, failures: tuple[Observation, ...]) -> Attribution:
        flaky = not self._flaky.isdisjoint(failures)
        return replace(attribution, failures=failures, comes_and_goes=flaky)

    def _may_be_a_cell(self, attribution: Attribution) -> bool:
        """Returns whether it accuses a link that has an end whose memory is not cleared."""
        failed = {device for each in self._open if each.task.taken for device in each.devices}
        return any(part[1:] and not failed.isdisjoint(part) for part in attribution.culprits)

    def _explained_by(self, attribution: Attribution) -> tuple[Observation, ...]:
        """Returns the open failures that involve a culprit, or that the attribution lists."""
        culprits, listed = [set(part) for part in attribution.culprits], set(attribution.failures)
        return tuple(
            failure
            for failure in self._open
            if failure in listed or any(c <= set(failure.devices) for c in culprits)
        )

    def _controls(self, work: Work) -> set[Devices]:
        """Returns the parts that did this work right every time."""
        return {part for part in self._passed[work] if (work, part) not in self._failed}

    def _firm(self, size: int) -> list[Observation]:
        """Returns open failures of `size` devices. A single hang or crash is too weak to count."""
        sized = [failure for failure in self._open if len(failure.devices) == size]
        if not causes.of(self._cause).stall:
            return sized
        holding: dict[int, set[Observation]] = defaultdict(set)
        for failure in self._all:
            for device in failure.devices:
                holding[device].add(failure)
        return [f for f in sized if len(set.intersection(*map(holding.__getitem__, f.devices))) > 1]

    def _flaky_devices(self) -> set[int]:
        """Returns the devices in intermittent failures, on which one trial proves little."""
        return {device for each in self._open if each in self._flaky for device in each.devices}

    def _lost(self) -> Iterator[Attribution]:
        for failure in self._open:
            if isinstance(failure.evidence, Breakdown) and failure.evidence.cause == "gpu-lost":
                yield Attribution(self._cause, "lost", (), tuple((d,) for d in failure.part))

    def _bad_alone(self) -> Iterator[Attribution]:
        alone = [failure for failure in self._open if len(failure.devices) == 1]
        failing, flaky = {failure.part for failure in alone}, not self._flaky.isdisjoint(alone)
        counts = Counts(self._passes if flaky else (), alone)
        for part, failures in grouped(self._firm(1), lambda failure: failure.part).items():
            controls = {each for failure in failures for each in self._controls_alone(failure)}
            controls -= failing
            # A device without a twin has no control. But data that it merely stores involves no
            # compiler, and some damage is beyond what a compiler does.
            is_sole = self._device_count == 1
            is_stored = is_sole and any(each.moved_data for each in failures)
            is_odd = any(each.physical for each in failures) or damage_varies(failures)
            is_physical = (is_sole or part in self._alike) and is_odd
            if is_stored or is_physical or (controls and not flaky):
                yield Attribution(self._cause, "alone", (), (part,))
            elif controls:
                tentative = counts.chance(part.__eq__, controls.__contains__) > DECIDED
                # Software that fails now and then would soon fail on a second device.
                if not tentative or len(failing) == 1:
                    yield Attribution(self._cause, "alone", (), (part,), tentative=tentative)

    def _controls_alone(self, failure: Observation) -> set[Devices]:
        controls = self._controls(failure.work)
        if not self._alike or failure.moved_data or causes.of(self._cause).dead_card:
            return controls
        # A bug in the compiler may spoil the code for one capability only.
        twins = next((group for group in self._alike if failure.devices[0] in group), ())
        return {part for part in controls if part[0] in twins}

    def _by_two_way(self) -> Iterator[Attribution]:
        """A fault of one card or link would spare the other pairs."""
        pairs = {f.part for f in self._open if f.task.check == catalog.TWO_WAY and f.part[1:]}
        if not pairs or self._passed[_TWO_WAY] or not pairs <= self._controls(_ONE_WAY):
            return
        # A link may well damage data only under that load, but it would not stall for it.
        is_sole_link = self._device_count == 2 and causes.of(self._cause).stall
        if is_sole_link or not set.intersection(*map(set, pairs)):
            on_nccl = (f for f in self._open if catalog.BY_ID[f.task.check].nccl != "none")
            yield Attribution("nccl-bug", "two-way", tuple(f for f in on_nccl if f.part[1:]))

    def _bad_with_all(self) -> Iterator[Attribution]:
        flaky = self._flaky_devices()
        pairs = (f for f in self._open if len(f.devices) == 2 and flaky.isdisjoint(f.devices))
        for work, failures in grouped(pairs, lambda failure: failure.work).items():
            if cleared := {end for pair in self._controls(work) for end in pair}:
                bad = {failure.part for failure in failures}
                for device in sorted({end for pair in bad for end in pair} - cleared):
                    if sum(device in pair for pair in bad) >= _LINKS_TO_ACCUSE_A_DEVICE:
                        yield Attribution(self._cause, "all-its-links", (), ((device,),))

    def _bad_links(self) -> Iterator[Attribution]:
        links: dict[Devices, None] = {}
        flaky = self._flaky_devices()
        for work, failures in grouped(self._firm(2), lambda failure: failure.work).items():
            cleared = {end for pair in self._controls(work) for end in pair}
            for pair, seen in grouped(failures, lambda failure: failure.part).items():
                controlled = cleared >= set(pair) or self._is_sole_link_at_fault(seen[0])
                if controlled and flaky.isdisjoint(pair):
                    links[pair] = None
        if link_sides(list(links)):
            yield Attribution(self._cause, "link-class", (), tuple(sorted(links)))
        else:
            yield from (Attribution(self._cause, "link", (), (pair,)) for pair in links)

    def _by_counts(self) -> Iterator[Attribution]:
        """Decides by statistics whether pairs that fail intermittently share a device or a link."""
        if self._flaky.isdisjoint(self._open):
            return
        small = [failure for failure in self._open if len(failure.devices) <= 2]
        counts = Counts(self._passes, small)
        pairs = grouped((f for f in small if len(f.devices) == 2), lambda failure: failure.part)
        for device in sorted(set(range(self._device_count)).intersection(*pairs) if pairs else ()):
            many = len(pairs) >= _LINKS_TO_ACCUSE_A_DEVICE
            if many and counts.chance_of_device(device) <= DECIDED:
                yield Attribution(self._cause, "counts", (), ((device,),))
        for pair, failures in pairs.items():
            if self._device_count > 2:
                decided = counts.chance_of_link(pair) <= DECIDED
            else:
                sole = any(map(self._is_sole_link_at_fault, failures))
                decided = sole and counts.chance_of_sole_link(pair) <= DECIDED
            if decided:
                yield Attribution(self._cause, "counts", (), (pair,))

    def _all_links_fail(self) -> bool:
        pairs = grouped((f for f in self._open if len(f.devices) == 2), lambda f: f.work)
        return len(self._open[0].devices) == 2 and any(
            not self._passed[work]
            and len({end for f in failures for end in f.devices}) == self._device_count > 2
            for work, failures in pairs.items()
        )

    def _is_sole_link_at_fault(self, failure: Observation) -> bool:
        """With two devices no other link is a control, so only a plain transfer can blame it."""
        check = catalog.BY_ID[failure.task.check]
        if self._cause == "wrong-result":
            telling = check.moves_only or failure.unordered
            telling |= check.id == catalog.SIZES and failure.moved_data
        else:  # between processes, the fault may just as well be in how they find each other
            telling = not check.computes and not check.between and self._cause != "crash"
        alone = self._controls((check.like_work_alone, 1, 1)) | self._controls((check.id, 2, 1))
        return (
            self._device_count == 2
            and telling
            and alone >= {(end,) for end in failure.part}
            and all(len(other.devices) > 1 for other in self._open)
        )

    def _by_nccl(self) -> Iterator[Attribution]:
        """NCCL is all that XLA and CuPy share. A bad card or link would take the error along."""
        by_check = grouped(self._open, lambda failure: failure.task.check)
        if self._cause != "wrong-result" or catalog.SIZES_BY_CUPY not in by_check:
            return
        by_xla = by_check.get(catalog.SIZES, [])[:_MOST_COMPARED]
        stays = (a for a, b in combinations(by_xla, 2) if a.part == b.part and same_places(a, b))
        is_elsewhere_too = any(catalog.BY_ID[check].nccl == "none" for check in by_check)
        if is_elsewhere_too or self._flaky_devices() or not self._passed[_COPIES]:
            return
        if any(not self._passed[failure.work] for failure in stays):
            on_nccl = tuple(failure for failure in self._open if len(failure.devices) > 1)
            yield Attribution("nccl-bug", "both-clients", on_nccl)

    def _by_rotation(self) -> Iterator[Attribution]:
        if self._cause != "wrong-result":
            return
        for failures in grouped(self._open, lambda failure: failure.work).values():
            distinct = list({failure.devices: failure for failure in failures}.values())
            for first, second in combinations(distinct[:_MOST_COMPARED], 2):
                if follows_card(first, second):
                    yield Attribution(self._cause, "follows-card", (), (first.wrong_devices,))
                    break
                if follows_place(first, second) and self._may_be_the_compiler(failures):
                    same_check = tuple(f for f in self._open if f.task.check == first.task.check)
                    yield Attribution("compiler-bug", "follows-place", same_check)
                    break

    def _may_be_the_compiler(self, failures: list[Observation]) -> bool:
        """Every card and link must be cleared: links that all fail alike look like the compiler."""
        work, check = failures[0].work, catalog.BY_ID[failures[0].task.check]
        if check.moves_only or check.between or self._passed[work] or self._flaky_devices():
            return False
        devices = {(device,) for failure in failures for device in failure.devices}
        if work[2] == 1:
            alike = all(same_damage(failures[0], other) for other in failures)
            return alike and len(devices) >= _DEVICES_TO_ACCUSE_THE_COMPILER
        alone = {catalog.DEVICE_PROBE, check.like_work_alone}
        probes = [(probe, 2, 2) for probe in (*catalog.LINK_PROBES, catalog.NCCL_PROBE)]
        return (
            all(self._controls((each, 1, 1)) >= devices for each in alone)
            and all(self._passed[probe] for probe in probes[:-1])
            and not any(each.work in probes or each.work[2] == 1 for each in self._open)
        )

    def _suspects(self) -> tuple[Devices, ...]:
        """Returns the devices common to the smallest open failures (or all), and failed links."""
        smallest = [f for f in self._open if len(f.devices) == len(self._open[0].devices)]
        held = [set(failure.devices) for failure in smallest]
        devices = set.intersection(*held) or set.union(*held)
        links = sorted({failure.part for failure in smallest if len(failure.part) == 2})
        return (*((device,) for device in sorted(devices)), *links)


def link_sides(links: Sequence[Devices]) -> list[Devices] | None:
    """Returns the device groups that exactly these links join, as across a socket, or None."""
    bad = set(links)
    ends = sorted({end for pair in bad for end in pair})
    cut_off: dict[int, set[int]] = {end: set() for end in ends}
    for a, b in bad:
        cut_off[a].add(b)
        cut_off[b].add(a)
    groups: dict[frozenset[int], Devices] = {}
    for end, others in cut_off.items():
        groups[frozenset(others)] = (*groups.get(frozenset(others), ()), end)
    # Each group must be cut off from every device outside it.
    complete = all(len(group) + len(others) == len(ends) for others, group in groups.items())
    return sorted(groups.values()) if len(bad) >= _FEWEST_LINKS and complete else None


def follows_card(first: Observation, second: Observation) -> bool:
    """Returns whether the error stayed on one device. Moved data may be the sender's fault."""
    moved = first.moved_data or catalog.between(first.task)
    on_one_device = len(first.wrong_devices) == 1 < len(first.devices)
    same = first.part == second.part and first.wrong_devices == second.wrong_devices
    return on_one_device and same and not moved and _all_changed_places(first, second)


def follows_place(first: Observation, second: Observation) -> bool:
    here, there = _by_place(first), _by_place(second)
    # Where several devices are wrong, a bad card may have spread it; then the values would differ.
    at_one_place = here.keys() == there.keys() and len(here) == 1 < len(first.devices)
    return _all_changed_places(first, second) and (at_one_place or same_damage(first, second))


def same_damage(first: Observation, second: Observation) -> bool:
    """Returns whether both have equal wrong values at equal places, not just NaN, inf or 0."""
    here, there = (
        {place: (wrong.leaf, wrong.index, wrong.got) for place, wrong in _by_place(each).items()}
        for each in (first, second)
    )
    return here == there and any(got not in _VALUES_THAT_ABSORB for _, _, got in here.values())


def damage_varies(failures: Sequence[Observation]) -> bool:
    """Returns whether one exact program on the same data was wrong in different ways."""
    ways: dict[object, set[tuple[Mismatch, ...]]] = defaultdict(set)
    for each in failures:
        if isinstance(each.evidence, Comparison) and each.evidence.method == "exact":
            where = (each.task.check, each.task.seed, each.task.level, each.evidence.what)
            ways[where].add(tuple(replace(m, pattern="") for m in each.evidence.mismatches))
    return any(len(own) > 1 for own in ways.values())


def same_places(first: Observation, second: Observation) -> bool:
    """Returns whether the same elements are wrong, although every device has changed its place."""
    here, there = (
        {place: (wrong.leaf, wrong.index, wrong.wrong) for place, wrong in _by_place(each).items()}
        for each in (first, second)
    )
    return here == there and _all_changed_places(first, second)


def _all_changed_places(first: Observation, second: Observation) -> bool:
    return all(a != b for a, b in zip(first.devices, second.devices, strict=True))


def _by_place(failure: Observation) -> dict[int, Mismatch]:
    assert isinstance(failure.evidence, Comparison)
    return {failure.devices.index(wrong.device): wrong for wrong in failure.evidence.mismatches}
