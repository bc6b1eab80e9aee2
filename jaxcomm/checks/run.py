"""One run of checks on this node, from the survey of the node to the report."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from jaxcomm.checks import judge
from jaxcomm.checks.burn.judge import with_experiments
from jaxcomm.checks.burn.run import Burnt, burn
from jaxcomm.checks.runner import PRELOAD, CardRunner, Runner, TaskRunner
from jaxcomm.checks.schedule import Schedule, run_programs
from jaxcomm.checks.stages import not_accepted, stages_of
from jaxcomm.core import catalog, causes, conclusion, orders, platforms
from jaxcomm.core.catalog import Check
from jaxcomm.core.errors import UsageError
from jaxcomm.core.events import Trial
from jaxcomm.core.node import Machine
from jaxcomm.core.options import Options
from jaxcomm.core.pipeline_plan import PipelinePlan
from jaxcomm.core.report import Finding, Report, Result
from jaxcomm.core.task import Task
from jaxcomm.core.topology import Topology
from jaxcomm.core.verdict import settle
from jaxcomm.diagnosis import mixed, speed
from jaxcomm.diagnosis.findings import summary_of
from jaxcomm.diagnosis.history import TrialHistory
from jaxcomm.diagnosis.results import result_of
from jaxcomm.engine import cache, environment
from jaxcomm.engine.journal import Journal
from jaxcomm.engine.local import LocalWorkers
from jaxcomm.engine.pool import WorkerPool
from jaxcomm.engine.requests import Folders
from jaxcomm.engine.scratch import scratch_folder
from jaxcomm.engine.watch import Watcher
from jaxcomm.node import lost
from jaxcomm.node.devices import Requirements, less_lost_cards, topology_of, uuids_of
from jaxcomm.node.rules.vetting import HostResults
from jaxcomm.node.run import start_node


async def check_this_node(options: Options, selected: list[Check], watcher: Watcher) -> Report:
    """Surveys the node, starts JAX, and runs the selected checks on its devices."""
    run, folders = CheckRun(options, selected, watcher), Folders()
    settings = environment.for_workers(os.environ, options.devices, options.cpu_only)
    local = LocalWorkers(PRELOAD, settings, watcher)
    pool = WorkerPool(watcher, local, options.inject)
    with contextlib.ExitStack() as scratch, contextlib.closing(pool):
        needs = Requirements(
            options.platform,
            options.expect_gpus,
            needs_cuda=True,
            needs_room=True,
            diagnose=options.diagnose,
        )
        start = await start_node(pool, local, watcher, needs)
        run.journal.keep("survey", [start.survey])
        run.journal.keep("start", [start.startup])
        machine = start.machine
        runner: Runner | None = None
        if start.may_run_programs:
            for fault in options.inject:
                fault.require_target(len(machine.devices))
            ordinals = tuple(device.ordinal for device in machine.devices)
            topology = topology_of(machine)
            try:
                if options.cache:
                    folders = Folders(cache.part_for(options.cache, machine, settings))
            except UsageError as error:  # a prolog must still find a bad card
                run.refusals.append(causes.finding("cache-refused", str(error)))
            with contextlib.suppress(UsageError, OSError):  # without room there, each card compiles
                # JAX's key for a program leaves out the card's model.
                if machine.platform.has_cards and len(topology.models) == 1 < len(ordinals):
                    shared = scratch.enter_context(scratch_folder(tempfile.gettempdir()))
                    folders = replace(folders, shared=str(shared))
            tasks = TaskRunner(pool, topology, ordinals, uuids_of(machine), folders)
            runner = CardRunner(tasks, machine, watcher) if machine.platform.has_cards else tasks
        await run.execute(machine, start.judged, runner)
    report = run.report()
    if folders.cache and report.verdict == "fail":  # the fault may be in one of its programs
        cache.discard(folders.cache)
    return report


class CheckRun:
    """The checks of one node, once its devices are known."""

    def __init__(self, options: Options, selected: list[Check], watcher: Watcher) -> None:
        self._options, self._checks, self._watcher = options, selected, watcher
        self._invocation = options.invocation()
        self.journal = Journal(options.logs, watcher.unsaved)
        self.refusals: list[Finding] = []
        self._machine, self._history = Machine(), TrialHistory(0)
        self._results: dict[str, Result] = {}
        self._host_findings: list[Finding] = []
        self._announced: set[str] = set()
        self._burnt = Burnt()
        self._before_the_burn: list[Finding] | None = None
        self._has_timed = self._expects_a_mix = False

    async def execute(self, machine: Machine, judged: HostResults, runner: Runner | None) -> None:
        """Runs the checks. Without a runner, only the host's results are reported."""
        options, self._machine = self._options, machine
        topology = replace(topology_of(machine), level=options.level)
        self._begin(judged, topology if runner else None)
        if runner is None:
            return
        self._history = TrialHistory(len(topology.devices), topology.capabilities)
        schedule = Schedule(
            runner,
            self._history,
            self._watcher.cancellation,
            self.journal,
            options.diagnose,
            self._finish,
            self._announce_culprits,
        )
        programs = [check for check in self._checks if check.function]
        for stage in stages_of(programs) if options.accept else filter(None, [programs]):
            if self._watcher.cancellation.reason or (options.accept and self._has_failed()):
                break
            if stage[0] in catalog.BURN:
                ids, self._before_the_burn = [check.id for check in stage], self._findings([])
                self._burnt = await burn(ids, topology, options, machine, schedule, self._watcher)
                for result in self._burnt.results:
                    self._finish(result)
            else:
                self._has_timed |= stage[0].timed
                here = replace(topology, timing=options.timing if stage[0].timed else None)
                await run_programs(stage, here, options, machine, schedule, self._rerun_on_cpu)

    def _has_failed(self) -> bool:
        results, findings = self._assessed(list(self._results.values()))
        so_far = Report(allow=self._options.allow, results=(*results,), findings=(*findings,))
        return settle(so_far, needs_evidence=False).exit_code != 0

    def _findings(self, results: Sequence[Result]) -> list[Finding]:
        usable = less_lost_cards(self._machine, self._host_findings)
        return judge.findings_of(self._history, usable, results, self._options.rerun_command)

    def _plan(self) -> PipelinePlan | None:
        trials = (trial for trial in self._history.trials if trial.task.purpose != "probe")
        return next((plan for trial in trials for plan in trial.events_of(PipelinePlan)), None)

    def _assessed(self, results: Sequence[Result]) -> tuple[list[Result], list[Finding]]:
        """Returns all findings so far, and the results as they leave them."""
        found, earlier = self._findings(results), self._before_the_burn
        if earlier is not None:
            experiments = [
                each for each in found if each.summary not in {f.summary for f in earlier}
            ]
            found = [*earlier, *with_experiments(self._burnt.findings, experiments)]
        found = lost.one_for_each_card([*self._host_findings, *found])
        usable = less_lost_cards(self._machine, found)
        results, findings = mixed.conclude(
            usable, results, found, self._history.refusal, self._plan()
        )
        measured = speed.fastest(self._history.trials)
        # An acceptance has no use for its floor until it has come to the timed checks.
        is_due = not self._options.accept or self._has_timed
        results, too_slow = speed.against_floor(
            results, measured, self._options.min_busbw if is_due else None
        )
        return results, [*findings, *too_slow]

    def report(self) -> Report:
        options, machine, history = self._options, self._machine, self._history
        cancellation = self._watcher.cancellation
        cancelled = cancellation.reason
        unfinished = f"interrupted by {cancelled}" if cancelled else "not run: see the findings"
        for check in self._checks:
            if check.id not in self._results:
                self._finish(result_of(check.id, history.trials, unfinished=unfinished))
        results, findings = self._assessed([self._results[check.id] for check in self._checks])
        gaps = [*judge.not_tested(history, machine, results, options.command, options.level)]
        gaps += not_accepted(options, machine, self._expects_a_mix) if options.accept else ()
        gaps += self._burnt.not_tested
        idle = (f for f in self._invocation.planted if f not in self._watcher.faults_acted)
        report = conclusion.conclude(
            self._invocation,
            machine,
            results,
            [*findings, *self.refusals],
            cancelled,
            not_tested=[*gaps, *(f"The planted fault {fault} never acted." for fault in idle)],
            seconds=cancellation.elapsed,
            measurements=tuple(measurement for _, measurement in speed.fastest(history.trials)),
            samples=tuple(self._burnt.samples),
            plan=self._plan(),
        )
        return self.journal.close(report)

    def _begin(self, judged: HostResults, topology: Topology | None) -> None:
        """Decides which checks get a result on this node, and reports the host's results."""
        if topology and len(topology.models) <= 1:
            judged.add(catalog.ONE_MODEL)
        if expect := self._options.expect:
            judged.add(catalog.AS_ORDERED.id, orders.vet(expect, orders.names_in(self._machine)))
            self._expects_a_mix = bool(topology and topology.models[1:])
        chosen = self._chosen(judged, topology)
        of_the_host = {result.id: result for result in judged.results if result.id in chosen}
        here = topology or Topology((), platforms.UNKNOWN)
        self._checks = [
            check
            for check in catalog.BY_ID.values()
            if check.id in of_the_host
            or (check.id in chosen and check.function and check.only_where(here))
        ]
        self._host_findings = [found for found in judged.findings if found.checks[0] in chosen]
        ids = [check.id for check in self._checks]
        self._watcher.progress.begin(self._machine, ids, self._invocation.planted)
        for result in of_the_host.values():
            self._finish(result)

    def _chosen(self, judged: HostResults, topology: Topology | None) -> set[str]:
        options = self._options
        chosen = {
            check.id
            for check in self._checks
            if check.level != "quick on GPUs"
            or check.runs_at(options.level, self._machine.platform)
            or check.id in options.only
        }
        # Whatever needs a mesh depends on whether the models can share one.
        is_mixed = topology and len(topology.models) > 1
        if is_mixed and any(check.of_mixed_models or check.needs_mesh for check in self._checks):
            of_the_mix = (check.id for check in catalog.CHECKS if check.of_mixed_models)
            chosen |= {check for check in of_the_mix if not self._is_skipped(check)}
            chosen -= {catalog.MIXED_MESH} if self._expects_a_mix else set()
            # A mesh that XLA refuses exercises no link, so only pair checks can show a bad one.
            is_allowed = any(each.startswith("mixed-gpu-models") for each in options.allow)
            if is_allowed or catalog.MIXED_MESH not in chosen:
                chosen |= {check for check in catalog.PAIR_CHECKS if not self._is_skipped(check)}
        chosen |= {catalog.AS_ORDERED.id}
        for result in (each for each in judged.results if each.status not in ("pass", "skip")):
            # A card that is known to be dead is not hidden by --only, but --skip may waive it.
            is_due = result.status == "fail" and not self._is_skipped(result.id)
            if is_due or topology is None or catalog.BY_ID[result.id].essential:
                chosen.add(result.id)
        return chosen

    def _is_skipped(self, check: str) -> bool:
        return any(fnmatchcase(check, glob) for glob in self._options.skip)

    def _announce_culprits(self) -> None:
        for attribution in (each for each in self._history.attributions() if each.culprits):
            if (summary := summary_of(attribution, self._machine)) not in self._announced:
                self._announced.add(summary)
                self._watcher.progress.found(attribution.cause, summary)

    def _finish(self, result: Result) -> None:
        self._results[result.id] = result
        if not (self._options.soak or self._options.min_busbw):  # which can still change a status
            self._watcher.progress.finished(result)

    async def _rerun_on_cpu(self, task: Task) -> Trial | None:
        devices = tuple(range(len(self._machine.devices)))
        settings = environment.for_workers(os.environ, len(devices), cpu_only=True)
        pool = WorkerPool(self._watcher, LocalWorkers(PRELOAD, settings, self._watcher))
        try:
            if (await pool.discover()).breakdown:
                return None
            runner = TaskRunner(pool, Topology(devices, platforms.CPU), devices)
            return await runner.start(replace(task, split=False), len(task.groups))
        finally:
            pool.close()
