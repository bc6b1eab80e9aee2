"""One run of checks, from the survey of the node to the report."""

import asyncio
import os
from dataclasses import replace
from fnmatch import fnmatchcase

from jaxcomm.checks import judge
from jaxcomm.checks.phases import run_programs
from jaxcomm.checks.runner import PRELOAD, TaskRunner
from jaxcomm.checks.schedule import Schedule
from jaxcomm.core import catalog
from jaxcomm.core.catalog import Check
from jaxcomm.core.options import Options
from jaxcomm.core.progress import Progress
from jaxcomm.core.report import Finding, Report, Result
from jaxcomm.core.topology import Topology
from jaxcomm.diagnosis import mixed
from jaxcomm.diagnosis.findings import summary_of
from jaxcomm.diagnosis.history import TrialHistory
from jaxcomm.diagnosis.results import result_of
from jaxcomm.engine import environment
from jaxcomm.engine.cancellation import Cancellation
from jaxcomm.engine.heading import heading
from jaxcomm.engine.journal import Journal
from jaxcomm.engine.local import LocalWorkers
from jaxcomm.engine.pool import WorkerPool
from jaxcomm.engine.watch import Watcher
from jaxcomm.node import host
from jaxcomm.node.rules.vetting import HostResults
from jaxcomm.node.run import survey

# Without these no other result could be trusted, so --only and --skip cannot hide their trouble.
_ESSENTIAL = ("host.jax", "host.devices")


async def check_this_node(
    options: Options, selected: list[Check], cancellation: Cancellation, progress: Progress
) -> Report:
    return await _Run(options, selected, cancellation, progress).execute()


class _Run:
    def __init__(
        self,
        options: Options,
        selected: list[Check],
        cancellation: Cancellation,
        progress: Progress,
    ):
        self._options, self._checks, self._cancellation, self._progress = (
            options,
            selected,
            cancellation,
            progress,
        )
        self._results: dict[str, Result] = {}
        self._journal = Journal(options.logs)
        self._watcher = Watcher(options.timeout, cancellation, progress)
        cpu_only = options.platform == "cpu"
        self._settings = environment.for_workers(os.environ, options.devices, cpu_only)
        self._local = LocalWorkers(PRELOAD, self._settings, self._watcher)
        self._pool = WorkerPool(self._watcher, self._local, options.inject)

    async def execute(self) -> Report:
        try:
            report, vetting, topology = await self._start()
            history = (
                TrialHistory(len(topology.devices), topology.capabilities)
                if topology
                else TrialHistory(0)
            )
            findings = self._begin(report, vetting, topology)
            if topology:
                await self._run_programs(history, topology, report)
        finally:
            self._pool.close()
        cancelled = self._cancellation.reason
        unfinished = f"interrupted by {cancelled}" if cancelled else "not run: see the findings"
        for check in self._checks:
            if check.id not in self._results:
                self._finish(result_of(check.id, history.trials, unfinished=unfinished))
        report = replace(
            report,
            results=tuple(self._results[check.id] for check in self._checks),
            findings=findings,
            not_tested=self._idle_faults(history),
            seconds=round(self._cancellation.elapsed, 2),
        )
        options = self._options
        report = judge.conclude(
            report, history, cancelled, options.allow_mixed, options.rerun_command
        )
        self._journal.close(report)
        if self._journal.folder:
            problem = f" (incomplete: {self._journal.error})" if self._journal.error else ""
            report = replace(report, logs=f"{self._journal.folder}{problem}")
        return report

    async def _start(self) -> tuple[Report, HostResults, Topology | None]:
        """Surveys the node while JAX is imported, before our own workers can look like a job."""
        options = self._options
        planted = tuple(map(str, options.inject))
        report = heading(options.command, options.strict)
        report = replace(report, planted=planted, level=options.level, seed=options.seed)
        quiet = replace(self._watcher, progress=Progress())  # the import takes longer
        startup, surveyed = await asyncio.gather(
            self._local.prepare(),
            survey(self._settings, options.platform != "cpu", quiet),
        )
        if not startup.breakdown:
            startup = await self._pool.discover()
        self._journal.keep("survey", [surveyed])
        self._journal.keep("start", [startup])
        backend, node = host.backend_of(startup), host.node_of(surveyed)
        report = host.describing(report, node, backend and host.with_every_gpu(backend, node))
        demands = host.Requirements(options.platform, options.expect_gpus, needs_cuda=True)
        vetting = host.judge_start(report.node, surveyed, startup, demands)
        if backend is None or not host.may_run_programs(vetting, backend):
            return report, vetting, None
        for fault in options.inject:
            fault.require_target(len(report.devices))
        topology = replace(
            host.topology_of(report, backend), level=options.level, timing=options.timing
        )
        return report, vetting, topology

    def _begin(
        self, report: Report, vetting: HostResults, topology: Topology | None
    ) -> tuple[Finding, ...]:
        """Settles which checks have a result here, and returns the host's findings for those."""
        options, is_mixed = self._options, topology is not None and len(topology.models) > 1
        if topology and not is_mixed:
            vetting.add("mixed.models")
        chosen = {
            check.id
            for check in self._checks
            if check.level != "quick on GPUs"
            or check.runs_at(options.level, report.platform)
            or check.id in options.only
        }
        # Whatever needs a mesh depends on whether the models can share one.
        if is_mixed and any(check.family == "mixed" or check.needs_mesh for check in self._checks):
            chosen |= {
                check.id
                for check in catalog.CHECKS
                if check.family == "mixed" and not (check.splits and self._is_skipped(check.id))
            }
        troubled = {r.id for r in vetting.results if r.status not in ("pass", "skip")}
        chosen |= troubled.intersection(_ESSENTIAL) if topology else troubled
        # A card that is known to be dead is not hidden by --only, but --skip may waive it.
        failed = {result.id for result in vetting.results if result.status == "fail"}
        chosen |= {id_ for id_ in failed if not self._is_skipped(id_)}
        vetted = {result.id: result for result in vetting.results if result.id in chosen}
        here = topology or Topology((), "cpu")
        self._checks = [
            check
            for check in catalog.BY_ID.values()
            if check.id in vetted
            or (check.id in chosen and check.function and check.only_where(here))
        ]
        self._progress.begin(report, [check.id for check in self._checks])
        for result in vetted.values():
            self._finish(result)
        return tuple(finding for finding in vetting.findings if finding.checks[0] in chosen)

    def _is_skipped(self, check: str) -> bool:
        return any(fnmatchcase(check, glob) for glob in self._options.skip)

    async def _run_programs(
        self, history: TrialHistory, topology: Topology, report: Report
    ) -> None:
        announced: set[str] = set()

        def announce_culprits() -> None:
            for attribution in (
                attribution for attribution in history.attributions() if attribution.culprits
            ):
                if (summary := summary_of(attribution, report)) not in announced:
                    announced.add(summary)
                    self._progress.found(attribution.cause, summary)

        options, programs = self._options, [check for check in self._checks if check.function]
        schedule = Schedule(
            TaskRunner(self._pool, topology, tuple(device.ordinal for device in report.devices)),
            history,
            self._cancellation,
            self._journal,
            options.diagnose,
            self._finish,
            announce_culprits,
        )
        await run_programs(programs, topology, options, report, schedule, self._watcher)

    def _idle_faults(self, history: TrialHistory) -> tuple[str, ...]:
        acted = self._watcher.faults_acted
        idle = [fault for fault in map(str, self._options.inject) if fault not in acted]
        return tuple(f"The planted fault {fault} never acted." for fault in idle)

    def _finish(self, result: Result) -> None:
        self._results[result.id] = result
        # A soak can still change any status, and --allow-mixed that of a refused mesh.
        options = self._options
        if not options.soak and not (result.id == mixed.MESH and options.allow_mixed):
            self._progress.finished(result)
