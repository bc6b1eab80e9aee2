"""Completes a report: its findings, its verdict, and what it leaves untested."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from jaxcomm.core import catalog
from jaxcomm.core.report import Report
from jaxcomm.core.text import count, some
from jaxcomm.core.topology import Topology
from jaxcomm.core.verdict import ONE_GPU, with_verdict
from jaxcomm.diagnosis import findings, mixed, speed
from jaxcomm.diagnosis.history import TrialHistory
from jaxcomm.node.rules import vetting


def conclude(
    report: Report,
    history: TrialHistory,
    cancelled: str | None,
    allow_mixed: bool,
    rerun_command: Callable[[str, int], str],
) -> Report:
    found = [
        mixed.with_masks(
            findings.of_attribution(attribution, history, report, rerun_command), report
        )
        for attribution in history.attributions()
        if attribution.cause != "interrupted"
    ]
    found += findings.of_slow_links(speed.link_speeds(history.trials, report), report)
    measurements = tuple(measurement for _, measurement in speed.fastest(history.trials))
    report = replace(report, findings=(*report.findings, *found), measurements=measurements)
    report = mixed.conclude(report, history.refusal, allow_mixed)
    report = with_verdict(report, cancelled)
    return replace(
        report,
        not_tested=(*_not_tested(report), *_pairs_left_out(report, history), *report.not_tested),
    )


def _not_tested(report: Report) -> Iterator[str]:
    ran = any(result.comparisons for result in report.results)
    if any(found.cause == "unsupported-accelerator" for found in report.findings):
        yield "No program was run on the accelerators."
        return
    if report.platform != "gpu":
        yield f"No GPU was tested{': this run used virtual CPU devices' if ran else ''}."
        packages = report.host.packages if report.host else ()
        if any(name.endswith("-plugin") for name in packages) and not report.gpus and ran:
            yield "JAX's CUDA plugin is installed, but no GPU is visible here."
    else:
        yield from vetting.unknowns(report.node)
        if len(report.devices) == 1:
            yield ONE_GPU
    reasons: dict[str, list[str]] = {}
    for result in report.results:
        if result.status == "skip" or (result.status == "warn" and result.comparisons):
            reasons.setdefault(result.detail, []).append(result.id)
    for reason, checks in reasons.items():
        yield f"{some(checks, 3)}: {reason}."
    if report.command == "bandwidth":
        if len(report.devices) == 2:
            yield "Whether the link is slow: there is no other to compare it with."
        return
    level, present = report.level or "quick", {result.id for result in report.results}
    topology = Topology(tuple(range(len(report.devices))), report.platform or "cpu")
    usual = [c for c in catalog.CHECKS if c.function and c.runs_at(level, report.platform)]
    if left_out := [c for c in usual if c.only_where(topology) and c.id not in present]:
        yield f"{count(len(left_out), 'check')} left out by --only or --skip."
    if level == "quick" and ran:
        yield "Half precision, Adam, several steps and most large messages: use --level full."
        if report.platform == "cpu":
            yield "Optimised machine code for most programs: use --level full."


def _pairs_left_out(report: Report, history: TrialHistory) -> Iterator[str]:
    tried = {frozenset(t.task.devices) for t in history.trials if t.task.check == "p2p.pairs"}
    pairs = math.comb(len(report.devices), 2)
    if report.level == "quick" and 0 < len(tried) < pairs:
        untried = f"{pairs - len(tried)} of {pairs} pairs of devices"
        yield f"{untried}, between processes: use --level full."
