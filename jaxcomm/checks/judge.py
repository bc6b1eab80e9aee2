"""Pure functions that turn the trials of a run into findings and a list of untested parts."""

import math
from collections.abc import Callable, Iterator, Sequence

from jaxcomm.core import catalog
from jaxcomm.core.events import NotTested
from jaxcomm.core.node import Machine
from jaxcomm.core.report import Finding, Result
from jaxcomm.core.task import Level
from jaxcomm.core.text import count, some
from jaxcomm.core.topology import Topology
from jaxcomm.diagnosis import findings, mixed, speed
from jaxcomm.diagnosis.history import TrialHistory
from jaxcomm.node import other_jobs
from jaxcomm.node.rules import vetting


def findings_of(
    history: TrialHistory,
    machine: Machine,
    results: Sequence[Result],
    rerun_command: Callable[[str, int], str],
) -> list[Finding]:
    """Returns a finding for each cause and culprit, each busy card and each slow link."""
    found = [
        findings.of_attribution(attribution, history, machine, results, rerun_command)
        for attribution in history.attributions()
        if attribution.cause != "interrupted"
    ]
    slow = findings.of_slow_links(speed.link_speeds(history.trials, machine), machine)
    busy = other_jobs.findings_of(history.trials, machine)
    return [*(mixed.with_masks(each, machine) for each in found), *busy, *slow]


def not_tested(
    history: TrialHistory, machine: Machine, results: Sequence[Result], command: str, level: Level
) -> Iterator[str]:
    platform, ran = machine.platform, any(result.comparisons for result in results)
    if machine.devices and not (platform.virtual or platform.has_cards):
        yield "No program was run on the accelerators."
        return
    yield from _of_the_hardware(machine, ran)
    yield from dict.fromkeys(gap.text for t in history.trials for gap in t.events_of(NotTested))
    if cached := sum(result.known.from_the_cache for result in results):
        yield f"The compiler was not tested again: {count(cached, 'check')} ran cached programs."
    reasons: dict[str, list[str]] = {}
    for result in results:
        if result.status == "skip" or (result.status == "warn" and result.comparisons):
            reasons.setdefault(result.detail, []).append(result.id)
    for reason, checks in reasons.items():
        yield f"{some(checks, 3)}: {reason}."
    if command in ("bandwidth", "accept") and len(machine.devices) == 2:
        yield "Whether the link is slow both ways: there is no other to compare it with."
    if command not in ("check", "accept"):
        return
    topology = Topology(tuple(range(len(machine.devices))), platform)
    present = {result.id for result in results}
    offered = catalog.offered_by_accept("local") if command == "accept" else catalog.CHECKS
    usual = [c for c in offered if c.function and c.runs_at(level, platform)]
    if left_out := [c for c in usual if c.only_where(topology) and c.id not in present]:
        yield f"{count(len(left_out), 'check')} left out by --only or --skip."
    if level == "quick" and ran:
        yield "Half precision, Adam, several steps and most large messages: use --level full."
        if platform.virtual:
            yield "Optimised machine code for most programs: use --level full."
        else:
            yield "XLA's autotuning and Triton's products in most programs: use --level full."
    tried = {frozenset(t.task.devices) for t in history.trials if t.task.check == catalog.P2P_PAIRS}
    if level == "quick" and 0 < len(tried) < (pairs := math.comb(len(machine.devices), 2)):
        untried = f"{pairs - len(tried)} of {pairs} pairs of devices"
        yield f"{untried}, between processes: use --level full."


def _of_the_hardware(machine: Machine, ran: bool) -> Iterator[str]:
    node = machine.node
    if machine.platform.has_cards:
        yield from vetting.unknowns(node)
        if len(machine.devices) == 1:
            yield "No link between GPUs was tested inside a node: it has just one GPU."
        return
    yield f"No GPU was tested{': this run used virtual CPU devices' if ran else ''}."
    packages = node.host.packages if node.host else ()
    if any(name.endswith("-plugin") for name in packages) and not node.gpus and ran:
        yield "JAX's CUDA plugin is installed, but no GPU is visible here."
