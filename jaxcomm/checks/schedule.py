"""Runs planned checks with their diagnosis, a soak and the search for cures, in that order."""

import asyncio
import functools
import math
import os
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from itertools import count

from jaxcomm.checks.runner import Runner
from jaxcomm.core import catalog, causes, plan
from jaxcomm.core.catalog import Check
from jaxcomm.core.events import Trial
from jaxcomm.core.node import Machine
from jaxcomm.core.options import Options
from jaxcomm.core.report import Result
from jaxcomm.core.task import Task
from jaxcomm.core.text import name_parts
from jaxcomm.core.topology import Topology
from jaxcomm.diagnosis import mixed, speed
from jaxcomm.diagnosis.blame import Attribution
from jaxcomm.diagnosis.cures import CureSearch
from jaxcomm.diagnosis.experiments import FaultLocator
from jaxcomm.diagnosis.history import TrialHistory
from jaxcomm.diagnosis.observations import failures_in
from jaxcomm.diagnosis.results import result_of
from jaxcomm.engine.cancellation import Cancellation
from jaxcomm.engine.environment import usable_cores
from jaxcomm.engine.journal import Journal

# Each worker costs some 200 MB, and two already overlap most of the compilation.
CHECK_WORKERS = min(2, usable_cores())
# Experiments mostly wait, when they look for a hang.
EXPERIMENT_WORKERS = 5


@dataclass
class Schedule:
    """Runs tasks as devices become free, and follows up each failure."""

    runner: Runner
    history: TrialHistory
    cancellation: Cancellation
    journal: Journal
    diagnose: bool
    finish: Callable[[Result], None]
    after_diagnosis: Callable[[], None]
    _waiting: Counter[str] = field(default_factory=Counter)  # unfinished tasks, by check
    _avoided: dict[str, str] = field(default_factory=dict)  # what was left out and why, by check
    _locators: dict[Topology, FaultLocator] = field(default_factory=dict)

    async def run(self, checks: Iterable[Check], topology: Topology, seed: int) -> None:
        planned = plan.make_plan(checks, topology, seed)
        for check, reason in planned.skipped.items():
            self.finish(Result(check, "skip", reason))
        self._waiting.update(task.check for task in planned.tasks)
        diagnosis, queue = self._diagnosis(topology), deque(planned.tasks)
        while queue and not self.cancellation.reason:
            queue = self._steer_clear(queue, topology)
            async for trial in dispatch(
                self.runner, queue, self.cancellation, CHECK_WORKERS, CHECK_WORKERS, self._is_urgent
            ):
                self._add(trial)
                self._tick_off(trial.task.check)
            await self._follow_up(diagnosis)

    async def run_also(self, tasks: list[Task], topology: Topology) -> None:
        """Runs tasks that a verdict needs even if they were not selected, unless already done."""
        known = self.history.hazards()
        done = {(t.task.check, t.task.groups, t.task.seed) for t in self.history.trials}
        await self.experiment(
            [
                t
                for t in tasks
                if (t.check, t.groups, t.seed) not in done and not known.in_the_way(t)
            ]
        )
        await self._follow_up(self._diagnosis(topology))

    async def soak(self, checks: list[Check], topology: Topology, seed: int, until: float) -> None:
        """Repeats the checks with fresh seeds. Only failures of a new kind are kept.

        The time spent diagnosing them does not count towards the soak's duration.
        """
        done = [trial for trial in self.history.trials if trial.task.purpose == "check"]
        tries = Counter({trial.task.check for trial in done})
        failures = Counter({trial.task.check for trial in done if _kinds_of_failure(trial)})
        seen = {kind for trial in done for kind in _kinds_of_failure(trial)}
        diagnosis = self._diagnosis(topology)
        for round_seed in count(seed + 1):
            known = self.history.hazards()
            tasks = plan.make_plan(checks, topology, round_seed).tasks
            queue = deque(task for task in tasks if not known.in_the_way(task))
            if not queue or self.cancellation.reason or time.monotonic() >= until:
                break
            failed: dict[str, bool] = {}
            async for trial in dispatch(
                self.runner,
                queue,
                self.cancellation,
                CHECK_WORKERS,
                EXPERIMENT_WORKERS,
                functools.partial(_ends_a_round, until),
            ):
                check, found = trial.task.check, _kinds_of_failure(trial)
                if not found <= seen:
                    seen |= found
                    self._add(trial)
                if found or not _was_cut_short(trial):
                    failed[check] = failed.get(check, False) or bool(found)
            tries.update(failed.keys())
            failures.update(check for check, went_wrong in failed.items() if went_wrong)
            paused = time.monotonic()
            await self._follow_up(diagnosis)
            until += time.monotonic() - paused
        for check in (check for check in tries if not self._waiting[check]):
            result = result_of(check, self.history.trials, self._avoided.get(check))
            self.finish(replace(result, tries=tries[check], failures=failures[check]))

    async def experiment(self, tasks: list[Task], until: float = math.inf) -> list[Trial]:
        """Runs tasks and returns the trials that finished. Cure trials stay out of the history."""
        trials = []
        # A search for a cure knows how many tries may run side by side.
        workers = max(EXPERIMENT_WORKERS, len({task.changes for task in tasks}))
        async for trial in dispatch(
            self.runner,
            deque(tasks),
            self.cancellation,
            workers,
            workers,
            lambda _: time.monotonic() >= until,
        ):
            self._add(trial)
            trials += [] if _was_cut_short(trial) else [trial]
        return trials

    @property
    def _has_deadline(self) -> bool:
        return math.isfinite(self.cancellation.remaining)

    def _is_urgent(self, trial: Trial) -> bool:
        """A hang or crash is diagnosed at once, so that later checks can avoid it.

        Under a deadline every failure is, as a culprit is more useful than further failures.
        """
        return bool(trial.breakdowns or (self._has_deadline and failures_in(trial)))

    def _add(self, trial: Trial) -> None:
        self.journal.keep(trial.task.check, trial.outcomes, trial.task)
        if trial.task.purpose != "cure":
            self.history.add(trial)

    def _diagnosis(self, topology: Topology) -> FaultLocator:
        """Returns the topology's one locator, which remembers its experiments and their time."""
        if topology not in self._locators:
            locator = FaultLocator(topology, self.history, self.cancellation, self.experiment)
            self._locators[topology] = locator
        return self._locators[topology]

    async def _follow_up(self, diagnosis: FaultLocator) -> None:
        if self.diagnose:
            await diagnosis.follow_up(self.after_diagnosis)

    def _steer_clear(self, queue: deque[Task], topology: Topology) -> deque[Task]:
        """Replaces each task that would hang or crash again by one on the other devices."""
        known = self.history.hazards()
        clear: deque[Task] = deque()
        for task in queue:
            if not (parts := known.in_the_way(task)):
                clear.append(task)
                continue
            smaller = plan.narrowed(task, parts, topology) if len(task.devices) > 2 else []
            clear += smaller
            self.history.avoided.append(task)
            reason = f"not run on {name_parts(parts)}, after a hang or crash there"
            self._avoided.setdefault(task.check, reason)
            self._waiting[task.check] += len(smaller)
            self._tick_off(task.check)
        return deque(plan.in_running_order(clear, self._has_deadline))

    def _tick_off(self, check: str) -> None:
        self._waiting[check] -= 1
        if not self._waiting[check]:
            self.finish(result_of(check, self.history.trials, self._avoided.get(check)))


def _kinds_of_failure(trial: Trial) -> set[Hashable]:
    failures = (each for each in failures_in(trial) if each.cause != "interrupted")
    return {(each.task.check, each.cause, each.part, each.wrong_devices) for each in failures}


def _ends_a_round(until: float, trial: Trial) -> bool:
    return bool(trial.breakdowns) or time.monotonic() >= until


def _was_cut_short(trial: Trial) -> bool:
    return any(breakdown.ending == "interrupted" for breakdown in trial.breakdowns)


async def dispatch(
    runner: Runner,
    queue: deque[Task],
    cancellation: Cancellation,
    busy: int,
    kept: int,
    pause_on: Callable[[Trial], object] = lambda _: False,
) -> AsyncIterator[Trial]:
    """Runs queued tasks and yields their trials. It starts no more once `pause_on` is true.

    On virtual devices, at most `busy` processes work at once, and at most `kept` stay alive.
    """
    running: set[asyncio.Task[Trial]] = set()
    paused = False
    while True:
        while queue and not (paused or cancellation.reason) and runner.has_room(queue[0], busy):
            running.add(runner.start(queue.popleft(), kept))
        if not running:
            return
        finished, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        for trial in (each.result() for each in finished):
            paused |= bool(pause_on(trial))
            yield trial


async def run_programs(
    checks: list[Check],
    topology: Topology,
    options: Options,
    machine: Machine,
    schedule: Schedule,
    rerun_on_cpu: Callable[[Task], Awaitable[Trial | None]],
) -> None:
    """Runs the checks, any soak and the cure search, and records all in the schedule's history."""
    history, soak_until = schedule.history, time.monotonic() + (options.soak or 0)
    mesh = [check for check in checks if check.id == catalog.MIXED_MESH]
    await schedule.run(mesh, topology, options.seed)
    # If mixed.mesh did not run, assume that XLA refuses mixed models, and keep them apart.
    has_run = any(trial.task.check == catalog.MIXED_MESH for trial in history.trials)
    apart = history.refusal is not None if has_run else len(topology.models) > 1
    topology, checks = replace(topology, apart=apart), [c for c in checks if c not in mesh]
    await schedule.run(checks, topology, options.seed)
    if history.refusal and mixed.may_be_a_bad_link(history.refusal):
        await schedule.run_also(_on_every_link(topology, options.seed), topology)
    await speed.remeasure_slow_links(
        lambda: speed.link_speeds(history.trials, machine),
        lambda slow: schedule.experiment([replace(x.task, purpose="narrowed") for x in slow]),
    )
    if options.soak:
        await schedule.soak(checks, topology, options.seed, soak_until)
    if not options.diagnose:
        return
    # Any setting may cure a planted fault, even one that has no effect on this platform.
    search = CureSearch(
        topology, machine, history, os.environ, schedule.experiment, bool(options.inject)
    )
    for attribution in (a for a in history.attributions() if a not in history.cure_attempts):
        if (attempt := await search.find_cure(attribution)) is None:
            continue
        if _may_be_the_backend(attribution, machine) and not schedule.cancellation.reason:
            trial = await rerun_on_cpu(replace(attribution.failures[0].task, purpose="cure"))
            if trial and not trial.breakdowns:
                attempt = replace(attempt, wrong_on_cpu=bool(failures_in(trial)))
        history.cure_attempts[attribution] = attempt


def _on_every_link(topology: Topology, seed: int) -> list[Task]:
    every_pair = replace(topology, level="full")
    checks = (catalog.BY_ID[check] for check in catalog.PAIR_CHECKS)
    return [
        task for check in checks for task in plan.tasks_for(check, every_pair, seed, "narrowed")
    ]


def _may_be_the_backend(attribution: Attribution, machine: Machine) -> bool:
    """Tells whether a rerun on virtual devices could show which backend has the bug."""
    is_wrong = causes.of(attribution.cause).wrong_values and attribution.basis != "two-way"
    blameless = is_wrong and not attribution.culprits
    computes = not catalog.BY_ID[attribution.failures[0].task.check].moves_only
    return blameless and computes and not machine.platform.virtual
