"""Finds links that are slow beside others of their kind."""

import statistics
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

from jaxcomm.core.events import Measurement
from jaxcomm.core.machine import Machine
from jaxcomm.core.task import Link, Task, link
from jaxcomm.core.trial import Trial


@dataclass(frozen=True)
class LinkSpeed:
    """The best that a link did on one path, in its slower direction."""

    task: Task
    path: str
    link: Link
    speed: float  # bytes a second
    usual: float | None  # the median of the other links of its kind
    is_slow: bool


def measurements_of(trial: Trial) -> list[Measurement]:
    """An operation takes as long as its slowest process."""
    merged: dict[Hashable, Measurement] = {}
    for each in trial.events_of(Measurement):
        key = (each.operation, each.devices, each.size)
        other = merged.get(key, replace(each, wrong=0))
        seconds, best = max(each.seconds, other.seconds), max(each.best, other.best)
        merged[key] = replace(each, seconds=seconds, best=best, wrong=each.wrong + other.wrong)
    return list(merged.values())


def fastest(trials: Iterable[Trial]) -> list[tuple[Task, Measurement]]:
    """Of repeated measurements the best stands, since noise only ever slows."""
    best: dict[Hashable, tuple[Task, Measurement]] = {}
    for trial in trials:
        for each in measurements_of(trial) if trial.task.purpose != "probe" else ():
            key = (each.operation, each.path, each.devices, each.size)
            if key not in best or (-each.wrong, each.best) < (
                -best[key][1].wrong,
                best[key][1].best,
            ):
                best[key] = (trial.task, each)
    return list(best.values())


def link_speeds(trials: Iterable[Trial], machine: Machine) -> list[LinkSpeed]:
    speeds: dict[tuple[str, Link], tuple[float, Task]] = {}
    for task, each in fastest(trials):
        if each.operation == "send":
            key, speed = (each.path, link(*each.devices)), each.size / each.best
            speeds[key] = (min(speed, speeds.get(key, (speed,))[0]), task)
    kinds: dict[Hashable, dict[Link, float]] = {}
    for (path, pair), (speed, _) in speeds.items():
        kinds.setdefault((path, _kind(pair, machine)), {})[pair] = speed
    found = []
    for (path, pair), (speed, task) in speeds.items():
        others = [s for other, s in kinds[path, _kind(pair, machine)].items() if other != pair]
        usual = statistics.median_high(others) if others else None
        is_slow = speed < machine.platform.slow_share * (usual or 0)
        found.append(LinkSpeed(task, path, pair, speed, usual, is_slow))
    return found


def _kind(pair: Link, machine: Machine) -> Hashable:
    """NVLink is not compared with PCIe, nor a near pair with a far one, nor model with model."""
    if not machine.platform.has_cards:
        return None
    cards = [machine.node.gpus[end] for end in pair]
    known = machine.pair_of(pair)
    wiring = known and ("NVLink" if known.nvlink else (known.distance, known.p2p))
    return (wiring, frozenset((card.name, card.pcie_width_max) for card in cards))
