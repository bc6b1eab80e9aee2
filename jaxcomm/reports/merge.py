"""Merges the reports of many nodes into one, numbering devices consecutively across nodes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jaxcomm
from jaxcomm.core import catalog, conclusion, platforms
from jaxcomm.core.catalog import NODES_ALIKE
from jaxcomm.core.causes import finding
from jaxcomm.core.node import Gpu
from jaxcomm.core.redaction import redacted
from jaxcomm.core.report import WORST_FIRST, Finding, NodeSummary, Report, Result
from jaxcomm.core.text import count, some
from jaxcomm.core.verdict import settle, with_allowances
from jaxcomm.reports import drift, standing

_GAPS_SHOWN = 20


def merge(reports: Mapping[str, Report]) -> Report:
    """Joins reports keyed by node. The result has no verdict; its texts keep per-node numbers."""
    nodes, first = [], 0
    results: dict[str, list[tuple[NodeSummary, Result]]] = defaultdict(list)
    alike: dict[object, list[Finding]] = defaultdict(list)
    kinds = [report.machine.platform for report in reports.values() if report.platform]
    platform = max(kinds, key=lambda kind: kind.has_cards, default=platforms.UNKNOWN)
    # As in one node's report, the GPUs that JAX does not use come after those that it does.
    used, spare = list[Gpu](), list[Gpu]()
    first_spare = sum(map(_cards_in_use, reports.values()))
    for name, report in reports.items():
        if platform.has_cards and report.machine.platform.virtual and not report.exit_code:
            report = without_gpus(report, "JAX has no GPU here, while other nodes have some")
        devices = tuple(range(first, first + len(report.devices)))
        traits = drift.traits_of(report)
        node = NodeSummary(name, report.verdict, report.summary, devices, traits, report.plan)
        nodes.append(node)
        for result in report.results:
            results[result.id].append((node, result))
        in_use, next_spare = _cards_in_use(report), first_spare + len(spare)
        unused = range(next_spare, next_spare + len(report.gpus[in_use:]))
        used += report.gpus[:in_use]
        spare += report.gpus[in_use:]
        for found in report.findings:
            of_cards = found.checks and catalog.is_of_the_host(found.checks[0])
            positions = (*devices[:in_use], *unused) if of_cards else devices
            own = name if found.devices or found.links or found.suspects else None
            alike[own, found.cause, found.severity, found.allowed, found.summary].append(
                _moved(found, name, positions)
            )
        first += len(devices)
    drifts = drift.findings(nodes, reports)
    merged = [_worst(each, len(nodes)) for id_, each in results.items() if id_ != NODES_ALIKE]
    if sum(bool(node.traits) for node in nodes) > 1:
        detail = some((found.summary for found in drifts), 2)
        merged.insert(0, Result(NODES_ALIKE, "warn" if drifts else "pass", detail))
    gaps = Counter(gap for report in reports.values() for gap in report.not_tested)
    everyone = tuple(replace(d, node=name) for name, each in reports.items() for d in each.devices)
    samples = tuple(
        replace(sample, device=node.devices[sample.device])
        for node, report in zip(nodes, reports.values(), strict=True)
        for sample in report.samples
        if 0 <= sample.device < len(node.devices)
    )
    some_report = next(iter(reports.values()))
    return Report(
        command=some_report.command,
        level=some_report.level,
        seed=some_report.seed,
        planted=tuple(dict.fromkeys(fault for each in reports.values() for fault in each.planted)),
        started=min(each.started for each in reports.values()),
        seconds=max(each.seconds for each in reports.values()),
        platform=platform.name,
        devices=everyone,
        gpus=(*used, *spare),
        versions={"jaxcomm": jaxcomm.__version__, **_usual_versions(list(reports.values()))},
        nodes=tuple(nodes),
        results=tuple(merged),
        findings=(*map(_on_its_nodes, alike.values()), *drifts, *drift.slow_nodes(reports)),
        not_tested=tuple(_in_words(gaps, len(nodes))),
        samples=samples,
        ordered=tuple(dict.fromkeys(order for each in reports.values() for order in each.ordered)),
    )


def _in_words(gaps: Counter[str], nodes: int) -> Iterator[str]:
    for gap, number in gaps.most_common(_GAPS_SHOWN):
        yield gap if number == nodes else f"On {count(number, 'node')}: {gap}"
    if len(gaps) > _GAPS_SHOWN:
        yield f"And {len(gaps) - _GAPS_SHOWN:,} more, each on few nodes."


def merge_saved(reports: Mapping[str, Report], allow: Sequence[str] = ()) -> Report:
    """Merges saved reports into one, which passes only if every node does."""
    reports = standing.as_nodes(reports, allow)
    doubts = list(standing.doubts(reports))
    everyone, merged = reports.values(), merge(reports)
    findings = conclusion.root_cause_first((*doubts, *merged.findings))
    report = redacted(replace(merged, findings=findings))
    tally = Counter(node.verdict for node in merged.nodes)
    unit = "report" if any(each.nodes for each in everyone) else "node"
    of_all, passed = f"of {count(len(reports), unit)}", f"all {len(reports)} {unit}s passed"
    # Containers may share a name, but not their cards.
    places = {(r.hostname or n, *(gpu.uuid for gpu in r.gpus)) for n, r in enumerate(everyone)}
    if unit == "node" and len(places) < len(reports):
        passed = f"all {len(reports)} reports passed, from {count(len(places), 'host')}"
    report = with_allowances(report, allow)
    if doubts:
        passed = f"none {of_all} failed, but {doubts[0].summary}"
    elif tally["warn"] or any(f.severity == "warn" and not f.allowed for f in report.findings):
        passed += ", with warnings"
    failed = f"{tally['fail']} {of_all} failed"
    unknown = f"{tally['error']} {of_all} gave no verdict"
    return settle(report, failed, unknown, passed, parts=tally, needs_evidence=False)


def _cards_in_use(report: Report) -> int:
    return len(report.devices) if report.machine.platform.has_cards else 0


def without_gpus(report: Report, summary: str, advice: str = "") -> Report:
    """Fails the report of a node that should have used GPUs, and did not."""
    failed = Result(catalog.DEVICES_FOUND, "fail", summary)
    found = finding("missing-gpu", summary, checks=(failed.id,))
    results = (failed, *(result for result in report.results if result.id != failed.id))
    findings = (replace(found, advice=advice or found.advice), *report.findings)
    return settle(replace(report, results=results, findings=findings), summary)


def _moved(found: Finding, name: str, positions: Sequence[int]) -> Finding:
    def moved(parts: Sequence[Any]) -> tuple[Any, ...]:
        known = range(len(positions))
        return tuple(
            positions[part] if isinstance(part, int) else tuple(positions[end] for end in part)
            for part in parts
            if all(end in known for end in ([part] if isinstance(part, int) else part))
        )

    devices, links, suspects = map(moved, (found.devices, found.links, found.suspects))
    return replace(found, nodes=(name,), devices=devices, links=links, suspects=suspects)


def _on_its_nodes(same: Sequence[Finding]) -> Finding:
    names = tuple(found.nodes[0] for found in same)
    where = names[0] if len(names) == 1 else f"{count(len(names), 'node')} ({some(names, 3)})"
    return replace(same[0], nodes=names, summary=f"on {where}: {same[0].summary}")


def _worst(each: Sequence[tuple[NodeSummary, Result]], nodes: int) -> Result:
    status = min((result.status for _, result in each), key=WORST_FIRST.index)
    names = [node.name for node, result in each if result.status == status]
    shown = max(
        (r for _, r in each if r.status == status), key=lambda r: (r.error or 0) / (r.bound or 1)
    )
    where = next(node.name for node, result in each if result is shown)
    others = f" (and on {count(len(names) - 1, 'other node')})" if len(names) > 1 else ""
    detail = f"on {where}{others}: {shown.detail}" if shown.detail else ""
    if status == "pass" and len(names) < nodes:
        detail = f"passed on {len(names)} of {nodes} nodes; the others did not run it"
    return replace(
        shown,
        detail=detail,
        seconds=max(result.seconds for _, result in each),
        devices=tuple(n.devices[d] for n, r in each for d in r.devices if 0 <= d < len(n.devices)),
        comparisons=dict(sum((Counter(result.comparisons) for _, result in each), Counter())),
        pairs={},
        values=(),
        facts=shown.facts | drift.speeds_by_device(each),
    )


def _usual_versions(reports: Sequence[Report]) -> dict[str, str]:
    tally = Counter(item for report in reports for item in report.versions.items())
    usual: dict[str, str] = {}
    for (name, version), _ in tally.most_common():
        usual.setdefault(name, version)
    return usual
