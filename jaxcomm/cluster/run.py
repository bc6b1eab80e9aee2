"""One run of checks on a cluster: each node by itself, and then the nodes together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from jaxcomm.cluster.fleet import Fleet
from jaxcomm.cluster.history import NodeHistory, UnresponsiveNode
from jaxcomm.cluster.relay import CheckNode
from jaxcomm.cluster.rounds import AcrossNodes
from jaxcomm.core import catalog
from jaxcomm.core.catalog import Check
from jaxcomm.core.causes import finding
from jaxcomm.core.faults import Fault
from jaxcomm.core.options import Options
from jaxcomm.core.progress import Progress
from jaxcomm.core.report import Finding, Report, Result
from jaxcomm.core.task import Task
from jaxcomm.core.text import some
from jaxcomm.core.trial import Trial
from jaxcomm.core.verdict import with_verdict
from jaxcomm.engine.cancellation import Cancellation
from jaxcomm.engine.heading import heading
from jaxcomm.engine.journal import Journal
from jaxcomm.engine.watch import Watcher
from jaxcomm.reports import drift
from jaxcomm.reports.merge import merge

_ANSWER = "host.nodes"
_DISCOVERY = ("host.jax", "host.devices")


class Nodes(Protocol):
    """What a launcher's fleet does for a run."""

    names: list[str]
    left_out: list[str]  # nodes that the launcher knows, each with the reason
    faults_acted: set[str]

    @property
    def silent(self) -> Mapping[str, UnresponsiveNode]: ...

    async def check_nodes(self, orders: Mapping[str, CheckNode]) -> dict[str, Report]: ...

    async def run(self, task: Task, names: Sequence[str]) -> Trial: ...


async def check_cluster(
    options: Options, selected: list[Check], cancellation: Cancellation, progress: Progress
) -> Report:
    fleet = Fleet(options, Watcher(options.timeout, cancellation, progress))
    run = ClusterRun(fleet, options, selected, cancellation, progress)
    try:
        await fleet.start()
        return await run.execute()
    finally:
        await fleet.close()


class ClusterRun:
    def __init__(
        self,
        fleet: Nodes,
        options: Options,
        selected: list[Check],
        cancellation: Cancellation,
        progress: Progress,
    ) -> None:
        self._fleet, self._options, self._cancellation, self._progress = (
            fleet,
            options,
            cancellation,
            progress,
        )
        self._chosen = [check.id for check in selected]
        self._across = [c.id for c in selected if c in catalog.ACROSS_NODES and c.function]
        self._journal = Journal(options.logs)

    async def execute(self) -> Report:
        options, fleet = self._options, self._fleet
        report = self._merged(await self._each_node())
        self._progress.begin(report, [*(result.id for result in report.results), *self._across])
        history = NodeHistory(report.nodes, lambda: fleet.silent)
        for result in report.results:
            if not result.id.startswith("host."):  # a node may still fall silent
                self._progress.finished(result)

        async def run(task: Task, nodes: Sequence[int]) -> Trial:
            trial = await fleet.run(task, [fleet.names[node] for node in nodes])
            self._journal.keep(task.check, trial.outcomes, task)
            # The log of a healthy worker is of no more use, and there are thousands.
            lean = tuple(replace(outcome, log="", phases=()) for outcome in trial.outcomes)
            return trial if trial.breakdowns else replace(trial, outcomes=lean)

        across, results = AcrossNodes(history, options, run, lambda: self._cancellation.reason), []
        for check in self._across:
            await across.check(check)
            cancelled = self._cancellation.reason
            results.append(history.result(check, cancelled and f"interrupted by {cancelled}"))
        report = replace(
            report,
            results=(*report.results, *results),
            findings=(*report.findings, *history.findings(options.rerun_command)),
            not_tested=(*report.not_tested, *self._gaps(history, results)),
            rounds=history.rounds,
            seconds=round(self._cancellation.elapsed, 2),
        )
        report = with_verdict(_with_silences(report, fleet.silent), self._cancellation.reason)
        self._journal.close(report)
        return replace(report, logs=str(self._journal.folder) if self._journal.folder else None)

    async def _each_node(self) -> dict[str, Report]:
        options, names = self._options, self._fleet.names
        local = options.for_one_node()
        own = tuple(id_ for id_ in self._chosen if catalog.BY_ID[id_] in catalog.CHECKS)
        orders = dict.fromkeys(names, CheckNode(local, own or _DISCOVERY))
        if (
            options.inject
        ):  # a fault's target is numbered across nodes, so count their devices first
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
        options, everyone = self._options, {}
        for name in self._fleet.names:
            report = reports.get(name, Report(summary="no report"))
            if report.summary == "nothing was tested" and self._across:
                report = replace(report, verdict="pass")  # its checks all needed more devices
            findings = tuple(found for found in report.findings if found.cause != "interrupted")
            everyone[name] = replace(report, findings=findings)
        planted = tuple(map(str, options.inject))
        head = replace(
            heading("check", options.strict),
            level=options.level,
            seed=options.seed,
            planted=planted,
        )
        report = merge(head, everyone)
        hidden = () if drift.CHECK in self._chosen else (drift.CHECK,)
        return replace(
            report,
            results=(Result(_ANSWER, "pass"), *(r for r in report.results if r.id not in hidden)),
            findings=tuple(
                found for found in report.findings if not hidden or found.checks != hidden
            ),
        )

    def _gaps(self, history: NodeHistory, results: Sequence[Result]) -> list[str]:
        gaps = [f"{r.id}: {r.detail}." for r in results if r.status in ("skip", "warn")]
        gaps += [f"Nodes left out: {some(self._fleet.left_out)}."] * bool(self._fleet.left_out)
        tried, pairs = history.pairs_tried("p2p.nodes"), math.comb(len(history.nodes), 2)
        if 0 < tried < pairs:
            gaps.append(f"{pairs - tried:,} of {pairs:,} pairs of nodes.")
        acted = self._fleet.faults_acted
        local = [set(node.devices) for node in history.nodes] if self._options.inject else []
        for fault in self._options.inject:
            if str(fault) not in acted and not any(own.issuperset(fault.target) for own in local):
                gaps.append(f"The planted fault {fault} never acted.")
        return gaps


def _within(faults: Sequence[Fault], positions: range) -> tuple[Fault, ...]:
    """Those on one node, in its own numbers."""
    own = (fault for fault in faults if all(end in positions for end in fault.target))
    return tuple(replace(f, target=tuple(end - positions.start for end in f.target)) for f in own)


def _with_silences(report: Report, silent: Mapping[str, UnresponsiveNode]) -> Report:
    unheard = [node.name for node in report.nodes if node.summary == "no report"]
    if not silent:
        undecided = [node.name for node in report.nodes if node.verdict == "error"]
        detail = f"no verdict from {some(undecided)}" if undecided else ""
        result = Result(_ANSWER, "error" if undecided else "pass", detail)
        return replace(report, results=(result, *report.results[1:]))
    found = [_of_silence(name, silence) for name, silence in silent.items()]
    result = Result(_ANSWER, "fail", f"no answer from {some(silent)}")
    if len(silent) == len(unheard) == len(report.nodes) and not any(
        s.busy for s in silent.values()
    ):
        summary = f"none of the nodes answered: {some(silent)}"
        found = [finding("launcher-failed", summary, evidence=found[0].evidence, checks=(_ANSWER,))]
        result = replace(result, status="error")
    nodes = tuple(
        replace(
            node,
            verdict="fail" if result.status == "fail" else "error",
            summary=silent[node.name].how,
        )
        if node.name in silent
        else node
        for node in report.nodes
    )
    return replace(
        report,
        nodes=nodes,
        results=(result, *report.results[1:]),
        findings=(*found, *report.findings),
    )


def _of_silence(name: str, silence: UnresponsiveNode) -> Finding:
    cause = "gpu-busy" if silence.busy else "node-unreachable"
    return finding(
        cause, f"{name} {silence.how}", evidence=silence.said, nodes=(name,), checks=(_ANSWER,)
    )
