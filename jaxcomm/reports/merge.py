"""The reports of many nodes as one. Devices are numbered on from node to node."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxcomm.core.causes import finding
from jaxcomm.core.node import Gpu
from jaxcomm.core.report import Finding, NodeSummary, Report, Result
from jaxcomm.core.text import count, some
from jaxcomm.core.verdict import ONE_GPU, root_cause_first
from jaxcomm.reports import drift

_WORST_FIRST = ("fail", "error", "warn", "pass", "skip")
_ONE_GPU_EACH = "No link within a node was tested, as each has one GPU."


def merge(heading: Report, reports: Mapping[str, Report]) -> Report:
    """Its verdict is left to the caller. Words keep each node's own numbers for its devices."""
    nodes, first = [], 0
    results: dict[str, list[tuple[NodeSummary, Result]]] = defaultdict(list)
    alike: dict[object, list[Finding]] = defaultdict(list)
    on_gpus = any(report.platform == "gpu" for report in reports.values())
    # As in one node's report, the GPUs that JAX does not use come after those that it does.
    used, spare = list[Gpu](), list[Gpu]()
    first_spare = sum(
        len(report.devices) for report in reports.values() if report.platform == "gpu"
    )
    for name, report in reports.items():
        if on_gpus and report.platform == "cpu" and report.verdict in ("pass", "warn"):
            report = _without_its_gpus(report)
        devices = tuple(range(first, first + len(report.devices)))
        node = NodeSummary(name, report.verdict, report.summary, devices, drift.traits_of(report))
        nodes.append(node)
        for result in report.results:
            results[result.id].append((node, result))
        in_use = len(devices) if report.platform == "gpu" else 0
        unused = range(
            first_spare + len(spare), first_spare + len(spare) + len(report.gpus[in_use:])
        )
        used += report.gpus[:in_use]
        spare += report.gpus[in_use:]
        for found in report.findings:
            of_cards = found.checks and found.checks[0].startswith("host.")
            positions = (*devices[:in_use], *unused) if of_cards else devices
            own = name if found.devices or found.links or found.suspects else None
            alike[own, found.cause, found.severity, found.summary].append(
                _moved(found, name, positions)
            )
        first += len(devices)
    drifts = drift.findings(nodes)
    merged = [_worst(each, len(nodes)) for id_, each in results.items() if id_ != drift.CHECK]
    if sum(bool(node.traits) for node in nodes) > 1:
        detail = some((found.summary for found in drifts), 2)
        merged.insert(0, Result(drift.CHECK, "warn" if drifts else "pass", detail))
    gaps = Counter(
        _ONE_GPU_EACH if gap == ONE_GPU and len(nodes) > 1 else gap
        for report in reports.values()
        for gap in report.not_tested
    )
    return replace(
        heading,
        platform="gpu"
        if on_gpus
        else next(filter(None, (r.platform for r in reports.values())), None),
        gpus=(*used, *spare),
        devices=tuple(
            replace(d, node=name) for name, each in reports.items() for d in each.devices
        ),
        nodes=tuple(nodes),
        results=tuple(merged),
        findings=(*map(_on_its_nodes, alike.values()), *drifts, *drift.slow_nodes(reports)),
        not_tested=tuple(
            gap if number == len(nodes) else f"On {count(number, 'node')}: {gap}"
            for gap, number in gaps.most_common(20)
        ),
        versions={**_usual_versions(list(reports.values())), **heading.versions},
    )


def merge_saved(reports: Mapping[str, Report]) -> Report:
    """It passes only if every node does."""
    first, everyone = next(iter(reports.values())), reports.values()
    heading = Report(
        command=first.command,
        level=first.level,
        seed=first.seed,
        started=min(report.started for report in everyone),
        seconds=max(report.seconds for report in everyone),
        planted=tuple(dict.fromkeys(fault for report in everyone for fault in report.planted)),
    )
    report = merge(heading, reports)
    tally = Counter(node.verdict for node in report.nodes)
    warned = any(found.severity == "warn" for found in report.findings)
    unit = "report" if any(each.nodes for each in everyone) else "node"
    of_all = f"of {count(len(report.nodes), unit)}"
    report = replace(report, findings=root_cause_first(report.findings))
    if tally["fail"]:
        return replace(report, verdict="fail", summary=f"{tally['fail']} {of_all} failed")
    if tally["error"]:
        return replace(
            report, verdict="error", summary=f"{tally['error']} {of_all} gave no verdict"
        )
    summary = f"all {len(report.nodes)} {unit}s passed{', with warnings' * warned}"
    return replace(report, verdict="warn" if warned else "pass", summary=summary)


def _without_its_gpus(report: Report) -> Report:
    summary = "JAX has no GPU here, while other nodes have some"
    failed = Result("host.devices", "fail", summary)
    return replace(
        report,
        verdict="fail",
        summary=summary,
        results=(failed, *(result for result in report.results if result.id != failed.id)),
        findings=(finding("missing-gpu", summary, checks=(failed.id,)), *report.findings),
    )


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
    status = min((result.status for _, result in each), key=_WORST_FIRST.index)
    names = [node.name for node, result in each if result.status == status]
    shown = max(
        (r for _, r in each if r.status == status), key=lambda r: (r.error or 0) / (r.bound or 1)
    )
    where = next(node.name for node, result in each if result is shown)
    others = f" (and on {count(len(names) - 1, 'other node')})" * (len(names) > 1)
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
    )


def _usual_versions(reports: Sequence[Report]) -> dict[str, str]:
    tally = Counter(item for report in reports for item in report.versions.items())
    usual: dict[str, str] = {}
    for (name, version), _ in tally.most_common():
        usual.setdefault(name, version)
    return usual
