"""Finds links that are slower than others of their kind, or than the user's minimum."""

from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from jaxcomm.core.causes import finding
from jaxcomm.core.events import Measurement, Trial
from jaxcomm.core.node import Machine
from jaxcomm.core.report import Finding, Result
from jaxcomm.core.speed import shares_of_usual
from jaxcomm.core.task import Link, Task, link
from jaxcomm.core.text import name_devices

# A busy host can spoil several tries in a row, but none speeds up a link.
_REMEASUREMENTS = 5


@dataclass(frozen=True)
class LinkSpeed:
    """A link's best measured speed on one path, in its slower direction."""

    task: Task
    path: str
    link: Link
    speed: float  # bytes a second
    share: float = 1.0  # as a fraction of the usual speed of its kind
    is_slow: bool = False
    one_way: bool = False  # it is slow against its own other direction

    def __str__(self) -> str:
        usual = self.speed / self.share / 1e9
        other = "the other way has" if self.one_way else "the usual is"
        return f"{self.speed / 1e9:.3g} GB/s at best, measured again; {other} {usual:.3g}"


async def remeasure_slow_links(
    speeds: Callable[[], Iterable[LinkSpeed]],
    measure: Callable[[list[LinkSpeed]], Awaitable[object]],
    most: int | None = None,
) -> set[Link]:
    """Measures the links that seem slow again, until none does or the rounds are used up.

    A round takes at `most` so many, and first those that have had the fewest turns. Returns the
    links that seem slow and have had none, which must not be accused.
    """
    turns: Counter[tuple[str, Link]] = Counter()
    for _ in range(_REMEASUREMENTS):
        slow = (each for each in speeds() if each.is_slow)
        if chosen := sorted(slow, key=lambda each: turns[each.path, each.link])[:most]:
            turns.update((each.path, each.link) for each in chosen)
            await measure(chosen)
    return {each.link for each in speeds() if each.is_slow and not turns[each.path, each.link]}


def measurements_of(trial: Trial) -> list[Measurement]:
    """Merges the processes' measurements: an operation takes as long as its slowest process."""
    merged: dict[Hashable, Measurement] = {}
    for each in trial.events_of(Measurement):
        key = (each.operation, each.devices, each.size)
        other = merged.get(key, replace(each, wrong=0))
        seconds, best = max(each.seconds, other.seconds), max(each.best, other.best)
        merged[key] = replace(each, seconds=seconds, best=best, wrong=each.wrong + other.wrong)
    return list(merged.values())


def fastest(trials: Iterable[Trial]) -> list[tuple[Task, Measurement]]:
    """Returns the best of each repeated measurement, since noise only ever slows."""
    best: dict[Hashable, tuple[Task, Measurement]] = {}
    for trial in trials:
        for each in measurements_of(trial) if trial.task.purpose != "probe" else ():
            # A send that is quick the second time is measured at a larger size.
            key = (each.operation, each.path, each.devices, each.operation == "send" or each.size)
            if key not in best or _rank(each) < _rank(best[key][1]):
                best[key] = (trial.task, each)
    return list(best.values())


def _rank(measured: Measurement) -> tuple[int, float]:
    return -measured.wrong, measured.best / max(measured.size, 1)


def link_speeds(trials: Iterable[Trial], machine: Machine) -> list[LinkSpeed]:
    speeds: dict[tuple[str, Link], tuple[float, Task]] = {}
    faster_way: dict[tuple[str, Link], float] = {}
    for task, each in fastest(trials):
        if each.operation == "send":
            key, speed = (each.path, link(*each.devices)), each.size / each.best
            speeds[key] = (min(speed, speeds.get(key, (speed,))[0]), task)
            faster_way[key] = max(speed, faster_way.get(key, 0.0))
    kinds: dict[Hashable, dict[Link, float]] = {}
    for (path, pair), (speed, _) in speeds.items():
        kinds.setdefault((path, _kind(pair, machine)), {})[pair] = speed
    shares = {kind: shares_of_usual(alike, tuple) for kind, alike in kinds.items()}
    found = []
    for (path, pair), (speed, task) in speeds.items():
        share = shares[path, _kind(pair, machine)].get(pair, 1.0)
        slow_share, of_the_other = machine.platform.slow_share, speed / faster_way[path, pair]
        if share >= slow_share and of_the_other < slow_share / 2:
            found.append(LinkSpeed(task, path, pair, speed, of_the_other, True, one_way=True))
        else:
            found.append(LinkSpeed(task, path, pair, speed, share, share < slow_share))
    return found


def against_floor(
    results: Sequence[Result], measured: Sequence[tuple[Task, Measurement]], floor: float | None
) -> tuple[list[Result], list[Finding]]:
    """Compares the largest all-reduce of each check with --min-busbw."""
    largest: dict[Hashable, tuple[str, Measurement]] = {}
    for task, each in sorted(measured, key=lambda pair: pair[1].size):
        if each.operation == "all-reduce":
            largest[task.check, each.devices] = (task.check, each)
    if floor is None:
        return list(results), []
    if not largest:
        return list(results), [finding("not-measured", "no all-reduce was timed for --min-busbw")]
    found = [
        finding(
            "slow",
            f"all-reduce over {each.path} has a bus bandwidth of {each.busbw:.3g} GB/s, against "
            f"--min-busbw {floor:g}",
            evidence=(f"{each.size:,} bytes on {name_devices(each.devices)}",),
            checks=(check,),
        )
        for check, each in largest.values()
        if each.busbw < floor
    ]
    details = {each.checks[0]: each.summary for each in found}
    failed = [
        replace(r, status="fail", detail=details[r.id]) if r.id in details else r for r in results
    ]
    return failed, found


def _kind(pair: Link, machine: Machine) -> Hashable:
    """Returns a key that is equal for comparable links: the same wiring and GPU models."""
    if not machine.platform.has_cards:
        return None
    cards = [machine.node.gpus[end] for end in pair]
    known = machine.pair_of(pair)
    wiring = known and ("NVLink" if known.nvlink else (known.distance, known.p2p))
    return (wiring, frozenset((card.name, card.pcie_width_max) for card in cards))
