"""Judges saved reports again, alone and as nodes, without trusting their saved verdicts."""

import contextlib
import datetime
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxcomm.core.catalog import NODES_ANSWER, is_program
from jaxcomm.core.causes import finding
from jaxcomm.core.report import Finding, Report, Result, Severity
from jaxcomm.core.text import count, some
from jaxcomm.core.verdict import is_unknown, settle, with_allowances

_AGAIN = "Run jaxcomm there again, with the same options on every node, and use the new report."
_DAY = 86400


def alone(saved: Report, allow: Sequence[str] = ()) -> Report:
    """Judges a saved report again. Only a new allowance can make its verdict better."""
    report = with_allowances(saved, allow)
    is_excused = _allowed(report) > _allowed(saved)
    failed, unfinished = some(_ids(report, "fail")), some(_ids(report, "error"))
    wrong, unknown = failed and f"{failed} failed", unfinished and f"{unfinished} could not finish"
    again = settle(report, wrong, unknown, parts=() if is_excused else [saved.verdict])
    if again.verdict == saved.verdict and not is_excused:
        return saved
    if again.verdict == "error" and not any(map(is_unknown, again.findings)):
        return _without_verdict(again, again.summary)
    return replace(again, decision=None)


def as_nodes(reports: Mapping[str, Report], allow: Sequence[str] = ()) -> dict[str, Report]:
    """Judges each report as a node: baselines excuse nothing, and running no program is no pass."""
    judged = {name: alone(_unexcused(report), allow) for name, report in reports.items()}
    idle = [name for name, each in judged.items() if not each.exit_code and not _programs(each)]
    if any(map(_programs, judged.values())):
        judged.update({name: _without_verdict(judged[name], "no program ran") for name in idle})
    return judged


def doubts(reports: Mapping[str, Report]) -> Iterator[Finding]:
    """Warns of stale reports and missing checks."""
    passed = {name: report for name, report in reports.items() if not report.exit_code}
    if passed and not any(_programs(r) or r.command == "inventory" for r in reports.values()):
        yield _doubt("no program ran on any node")
    times = dict(_start_times(reports))
    newest = max(times.values(), default=0.0)
    if old := tuple(name for name in passed if newest - times.get(name, newest) > _DAY):
        days = count(int((newest - min(map(times.__getitem__, old))) // _DAY), "day")
        summary = f"the report of {some(old, 3)} is older than the newest, by up to {days}"
        yield _doubt(summary, nodes=old)
    # Which checks apply depends on the devices.
    offered: dict[object, set[str]] = defaultdict(set)
    for report in reports.values():
        offered[_models(report)] |= _programs(report)
    by_gap: dict[frozenset[str], list[str]] = defaultdict(list)
    for name, report in passed.items():
        if gap := frozenset(offered[_models(report)] - _programs(report)):
            by_gap[gap].append(name)
    for gap, names in by_gap.items():
        summary = f"{some(names, 3)} did not run {some(sorted(gap), 3)}, as other nodes did"
        yield _doubt(summary, nodes=tuple(names))


def without_repeats(named: list[tuple[str, Report]]) -> tuple[dict[str, Report], list[Finding]]:
    """Returns the distinct reports by path, and a warning if any was named or copied twice."""
    runs: dict[object, dict[str, Report]] = defaultdict(dict)
    unique, repeats = {}, []
    for path, report in named:
        alike = runs[report.hostname, report.started, report.seconds]
        first = next((name for name, other in alike.items() if other == report), None)
        if first is None:
            unique[path] = alike[path] = report
        else:
            repeats.append(f"{path} is the same report as {first}")
    if not repeats:
        return unique, []
    found = finding("not-comparable", f"{some(repeats, 2)}, and counts once", "warn")
    return unique, [replace(found, advice="See whether a node's own report is missing.")]


def with_absent_nodes(merged: Report, reports: Sequence[Report], expected: Sequence[str]) -> Report:
    """Fails the report if an expected node has none. A name without a domain matches any domain."""
    hosts = {name for report in reports for name in _hosts(report)}
    short = {host.partition(".")[0] for host in hosts}
    absent = tuple(
        name
        for name in dict.fromkeys(expected)
        if name not in hosts | short and name.partition(".")[0] not in hosts
    )
    if not absent:
        return merged
    summary = f"no report from {some(absent)}, against --expect-nodes"
    found = finding("node-unreachable", summary, nodes=absent, checks=(NODES_ANSWER,))
    others = tuple(result for result in merged.results if result.id != NODES_ANSWER)
    results = (Result(NODES_ANSWER, "fail", summary), *others)
    findings = (replace(found, advice=_AGAIN), *merged.findings)
    summary = f"{merged.summary}; {summary}" if merged.exit_code else summary
    return amended(replace(merged, results=results, findings=findings), summary)


def amended(report: Report, summary: str) -> Report:
    """Judges a report again after findings have been added, or --strict has been set."""
    return settle(report, summary, summary, summary, [report.verdict], needs_evidence=False)


def _allowed(report: Report) -> int:
    return sum(found.allowed for found in report.findings)


def _hosts(report: Report) -> list[str]:
    return [node.name for node in report.nodes] or [report.hostname]


def _ids(report: Report, *statuses: str) -> list[str]:
    return [result.id for result in report.results if result.status in statuses]


def _programs(report: Report) -> set[str]:
    return set(filter(is_program, _ids(report, "pass", "warn", "fail")))


def _models(report: Report) -> object:
    return len(report.nodes), tuple(device.model for device in report.devices)


def _start_times(reports: Mapping[str, Report]) -> Iterator[tuple[str, float]]:
    for name, report in reports.items():
        with contextlib.suppress(ValueError, OverflowError):
            yield name, datetime.datetime.fromisoformat(report.started).timestamp()


def _unexcused(report: Report) -> Report:
    if not report.changes or not (failed := _ids(report, "fail")):
        return report

    def restored(found: Finding) -> Finding:
        excused = found.severity == "info" and not set(failed).isdisjoint(found.checks)
        return replace(found, severity="fail") if excused else found

    summary = f"{some(failed)} failed; {report.summary}"
    findings = tuple(map(restored, report.findings))
    return amended(replace(report, findings=findings, changes=None), summary)


def _without_verdict(report: Report, why: str) -> Report:
    return amended(replace(report, findings=(_doubt(why, "fail"), *report.findings)), why)


def _doubt(summary: str, severity: Severity = "warn", **rest: Any) -> Finding:
    return replace(finding("not-comparable", summary, severity, **rest), advice=_AGAIN)
