"""One run of checks on a cluster: each node by itself, and then the nodes together."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from jaxcomm.cluster import rendezvous, speeds
from jaxcomm.cluster.agreement import asked_for, disagreement
from jaxcomm.cluster.fleet import PATIENCE_TO_START, Fleet
from jaxcomm.cluster.follower import follow
from jaxcomm.cluster.history import NodeHistory, UnresponsiveNode
from jaxcomm.cluster.relay import CheckNode
from jaxcomm.cluster.rounds import AcrossNodes
from jaxcomm.core import catalog, conclusion, orders
from jaxcomm.core.catalog import NODES_ALIKE, NODES_ANSWER, Check
from jaxcomm.core.causes import finding
from jaxcomm.core.events import Trial
from jaxcomm.core.faults import Fault
from jaxcomm.core.node import Machine
from jaxcomm.core.options import Options
from jaxcomm.core.report import (
    Finding,
    NodeSummary,
    Report,
    Result,
    Severity,
    Status,
    Verdict,
)
from jaxcomm.core.task import Task
from jaxcomm.core.text import some
from jaxcomm.core.verdict import settle
from jaxcomm.diagnosis import speed
from jaxcomm.diagnosis.speed import LinkSpeed
from jaxcomm.engine.journal import Journal
from jaxcomm.engine.watch import Watcher
from jaxcomm.reports import drift
from jaxcomm.reports.merge import merge

_DISCOVERY = tuple(check.id for check in catalog.CHECKS if check.essential)
_BY_PAIRS = tuple(check.id for check in catalog.BY_ID.values() if check.nodes == "pairs")
_OF_ONE_NODE = catalog.offered_by_accept("local")
_MOST_REMEASURED = 16  # in one round, of the links that seem slow


class Nodes(Protocol):
    """What a launcher's fleet does for a run."""

    names: list[str]
    left_out: list[str]  # nodes that the launcher knows, each with the reason
    faults_acted: set[str]

    @property
    def silent(self) -> Mapping[str, UnresponsiveNode]: ...

    async def check_nodes(self, orders: Mapping[str, CheckNode]) -> dict[str, Report]: ...

    async def run(self, task: Task, names: Sequence[str]) -> Trial: ...


async def check_cluster(options: Options, selected: list[Check], watcher: Watcher) -> Report:
    meeting = None
    if options.launcher == "env":
        meeting = rendezvous.find(options, os.environ, options.timeout * PATIENCE_TO_START)
        if meeting.rank != 0 or meeting.only_listens:
            return await follow(meeting, options, watcher)
    fleet = Fleet(options, watcher)
    run = ClusterRun(fleet, options, selected, watcher)
    try:
        await (fleet.meet(meeting) if meeting else fleet.start())
        own = {meeting.names[0]: asked_for(options, len(meeting.names))} if meeting else {}
        if differ := disagreement({**own, **fleet.asked}):
            result = Result(NODES_ANSWER, "error", differ.summary)
            found = replace(differ, checks=(NODES_ANSWER,))
            report = conclusion.conclude(options.invocation(), Machine(), [result], [found])
        else:
            report = await run.execute()
        if meeting:
            await fleet.announce(report)
        return report
    finally:
        await fleet.close()


class ClusterRun:
    def __init__(
        self, fleet: Nodes, options: Options, selected: list[Check], watcher: Watcher
    ) -> None:
        self._fleet, self._options = fleet, options
        self._cancellation, self._progress = watcher.cancellation, watcher.progress
        self._chosen = [check.id for check in selected]
        self._across = [c.id for c in selected if c.nodes]
        self._journal = Journal(options.logs, watcher.unsaved)

    async def execute(self) -> Report:
        options, fleet = self._options, self._fleet
        invocation = options.invocation()
        reports = await self._each_node()
        alone = _with_unmet_orders(self._merged(reports), reports.values())
        checks = [NODES_ANSWER, *(result.id for result in alone.results), *self._across]
        self._progress.begin(alone.machine, checks, invocation.planted, fleet.names)
        history = NodeHistory(alone.nodes, lambda: fleet.silent)
        for result in alone.results:
            if not catalog.is_of_the_host(result.id):  # a node may still fall silent
                self._progress.finished(result)

        on_sockets: dict[str, None] = {}

        async def run(task: Task, nodes: Sequence[int]) -> Trial:
            names = [fleet.names[node] for node in nodes]
            trial = await fleet.run(task, names)
            on_sockets.update(
                dict.fromkeys(speeds.on_sockets(trial, {n: reports[n] for n in names}))
            )
            self._journal.keep(task.check, trial.outcomes, task)
            # Drop the logs of healthy workers: they are of no more use, and there are thousands.
            lean = tuple(replace(outcome, log="", phases=()) for outcome in trial.outcomes)
            return trial if trial.breakdowns else replace(trial, outcomes=lean)

        models = [device.model for device in alone.devices]
        across = AcrossNodes(history, models, options, run, lambda: self._cancellation.reason)
        results = []
        for check in self._across:
            await across.check(check)
            cancelled = self._cancellation.reason
            results.append(history.result(check, cancelled and f"interrupted by {cancelled}"))
        slow = await self._slow_links(across, history, alone.machine.platform.slow_share)
        measured = speed.fastest(history.trials)
        results, too_slow = speed.against_floor(results, measured, options.min_busbw)
        too_slow += speeds.of_untimed(measured, history, options.min_busbw)
        of_the_network = [*slow, *too_slow, *speeds.of_sockets(list(on_sockets))]
        nodes, answered, unanswered = _judge_answers(alone.nodes, fleet.silent, bool(reports))
        report = conclusion.conclude(
            invocation,
            alone.machine,
            [answered, *alone.results, *results],
            [
                *unanswered,
                *alone.findings,
                *history.findings(options.rerun_command),
                *of_the_network,
            ],
            self._cancellation.reason,
            not_tested=[*alone.not_tested, *self._gaps(history, results)],
            seconds=self._cancellation.elapsed,
            nodes=nodes,
            rounds=history.rounds,
            measurements=tuple(measurement for _, measurement in measured),
            samples=alone.samples,
        )
        return self._journal.close(report)

    async def _slow_links(
        self, across: AcrossNodes, history: NodeHistory, share: float
    ) -> list[Finding]:
        def measured() -> list[LinkSpeed]:
            return speeds.between_nodes(history.trials, history.nodes, share)

        unsure = await speed.remeasure_slow_links(
            measured,
            lambda slow: across.again((each.task.check, each.link) for each in slow),
            _MOST_REMEASURED,
        )
        return speeds.of_slow_links(measured(), history.nodes, unsure)

    async def _each_node(self) -> dict[str, Report]:
        options, names = self._options, self._fleet.names
        local = options.for_one_node()
        own = tuple(id_ for id_ in self._chosen if catalog.BY_ID[id_] in _OF_ONE_NODE)
        orders = dict.fromkeys(names, CheckNode(local, own or _DISCOVERY))
        # A fault's target is numbered across nodes, so their devices are counted first.
        if options.inject:
            counted = await self._fleet.check_nodes(
                dict.fromkeys(names, CheckNode(local, _DISCOVERY))
            )
            first = 0
            for name, report in counted.items():
                faults = _within(options.inject, range(first, first + len(report.devices)))
                orders[name] = replace(orders[name], options=replace(local, inject=faults))
                first += len(report.devices)
            for fault in options.inject if first else ():
                fault.require_target(first)
        return await self._fleet.check_nodes(orders)

    def _merged(self, reports: dict[str, Report]) -> Report:
        everyone = {}
        for name in self._fleet.names:
            report = reports.get(name, Report(summary="no report"))
            if name in reports and self._across and report.verdict == "error":
                report = settle(report, needs_evidence=False)  # its checks may need more devices
            findings = tuple(found for found in report.findings if found.cause != "interrupted")
            everyone[name] = replace(report, findings=findings)
        merged = merge(everyone)
        if NODES_ALIKE in self._chosen:
            return merged
        return replace(
            merged,
            results=tuple(result for result in merged.results if result.id != NODES_ALIKE),
            findings=tuple(found for found in merged.findings if found.checks != (NODES_ALIKE,)),
        )

    def _gaps(self, history: NodeHistory, results: Sequence[Result]) -> list[str]:
        gaps = [f"{r.id}: {r.detail}." for r in results if r.status in ("skip", "warn")]
        gaps += [f"Nodes left out: {some(self._fleet.left_out)}."] if self._fleet.left_out else []
        tried, pairs = max(map(history.pairs_tried, _BY_PAIRS)), math.comb(len(history.nodes), 2)
        if 0 < tried < pairs:
            gaps.append(f"{pairs - tried:,} of {pairs:,} pairs of nodes.")
        gaps += speeds.not_compared(history.nodes) if self._options.timing else []
        if self._options.accept and not self._options.min_busbw:
            gaps.append("Whether all links between nodes are slow alike: give --min-busbw.")
        if self._options.burn and not self._options.accept:
            gaps.append("The links between nodes: use jaxcomm check and jaxcomm bandwidth.")
        acted = self._fleet.faults_acted
        local = [set(node.devices) for node in history.nodes] if self._options.inject else []
        for fault in self._options.inject:
            if str(fault) not in acted and not any(own.issuperset(fault.target) for own in local):
                gaps.append(f"The planted fault {fault} never acted.")
        return gaps


def _with_unmet_orders(merged: Report, reports: Collection[Report]) -> Report:
    """Each node has met one of the orders, or failed. Each order needs a node too."""
    check = catalog.AS_ORDERED.id
    if len(reports) < len(merged.nodes) or not all(map(drift.order_met_by, reports)):
        return merged
    nodes = [orders.names_in(report.machine) for report in reports]
    unmet = [o for o in merged.ordered if not any(orders.is_met(o, names) for names in nodes)]
    if not unmet:
        return merged
    found = finding("not-as-ordered", f"no node has {some(unmet)}", checks=(check,))
    results = (Result(check, "fail", found.summary), *(r for r in merged.results if r.id != check))
    return replace(merged, results=results, findings=(found, *merged.findings))


def _within(faults: Sequence[Fault], positions: range) -> tuple[Fault, ...]:
    """Returns the faults whose targets are all on one node, renumbered for that node."""
    own = (fault for fault in faults if all(end in positions for end in fault.target))
    return tuple(replace(f, target=tuple(end - positions.start for end in f.target)) for f in own)


def _judge_answers(
    nodes: tuple[NodeSummary, ...], silent: Mapping[str, UnresponsiveNode], any_reported: bool
) -> tuple[tuple[NodeSummary, ...], Result, list[Finding]]:
    """Judges host.nodes. Returns the nodes with silent ones marked, the result, and findings."""
    if not silent:
        undecided = [node.name for node in nodes if node.verdict == "error"]
        detail = f"no verdict from {some(undecided)}" if undecided else ""
        return nodes, Result(NODES_ANSWER, "error" if undecided else "pass", detail), []
    found = [_of_silence(name, silence) for name, silence in silent.items()]
    at_fault = {name for name, silence in silent.items() if not silence.busy}
    if len(at_fault) == len(nodes) and not any_reported:
        summary, said = f"none of the nodes answered: {some(silent)}", found[0].evidence
        found = [finding("launcher-failed", summary, evidence=said, checks=(NODES_ANSWER,))]
        at_fault = set()
    marks: dict[str, Verdict] = {name: "fail" if name in at_fault else "error" for name in silent}
    marked = tuple(
        replace(n, verdict=marks[n.name], summary=silent[n.name].how) if n.name in silent else n
        for n in nodes
    )
    status: Status = "fail" if at_fault else "error"
    return marked, Result(NODES_ANSWER, status, f"no answer from {some(silent)}"), found


def _of_silence(name: str, silence: UnresponsiveNode) -> Finding:
    cause = "gpu-busy" if silence.busy else "node-unreachable"
    severity: Severity = "warn" if silence.busy else "fail"
    found = finding(cause, f"{name} {silence.how}", severity, checks=(NODES_ANSWER,))
    return replace(found, evidence=silence.said, nodes=(name,))
