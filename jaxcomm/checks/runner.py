"""Decides which workers a task needs, and whether it can run beside the running tasks."""

import asyncio
import math
import time
from collections.abc import Awaitable
from typing import Protocol

from jaxcomm.core import catalog
from jaxcomm.core.events import Breakdown, Outcome, Phase, Trial
from jaxcomm.core.node import Machine
from jaxcomm.core.task import Devices, Groups, Task
from jaxcomm.core.topology import Topology, two_meshes
from jaxcomm.engine.environment import for_experiment
from jaxcomm.engine.pool import Reuse, WorkerPool, WorkerSpec, none_broke_down
from jaxcomm.engine.requests import Assignment, Folders, Preload
from jaxcomm.engine.watch import Watcher
from jaxcomm.node import lost, other_jobs
from jaxcomm.node.run import survey_every_card, survey_node

PRELOAD = Preload(("numpy", "jax", "flax.linen", "optax"), "checks.programs.worker")


class Runner(Protocol):
    """Runs tasks on a machine. `most_workers` limits the processes on virtual devices."""

    def has_room(self, task: Task, most_workers: int) -> bool: ...

    def start(self, task: Task, most_workers: int) -> "asyncio.Task[Trial]": ...


class TaskRunner:
    """Runs tasks in the workers of a pool that has discovered its devices."""

    def __init__(
        self,
        pool: WorkerPool,
        topology: Topology,
        ordinals: tuple[int, ...],
        uuids: tuple[str, ...] = (),
        folders: Folders | None = None,
    ) -> None:
        """`ordinals` and any `uuids` cover every device, even those outside the topology."""
        self._pool, self._topology, self._folders = pool, topology, folders or Folders()
        self._has_cards = topology.platform.has_cards
        self._gpus = topology.devices if self._has_cards else ()
        self._running: list[tuple[Task, list[WorkerSpec]]] = []
        self._has_broken_down = False
        # After a gap in its ordinals, JAX 0.11.2 can compile nothing.
        has_gap = any(ordinals[gpu] != number for number, gpu in enumerate(self._gpus))
        pool.adopt(None if has_gap else WorkerSpec((self._gpus,)), ordinals, uuids)

    def leave_out(self, gpus: Devices) -> None:
        """Keeps workers from opening these GPUs beside those of their task."""
        self._gpus = tuple(gpu for gpu in self._gpus if gpu not in gpus)

    def has_room(self, task: Task, most_workers: int) -> bool:
        tasks = [*(each for each, _ in self._running), task]
        # An experiment on memory takes a share of the host's too.
        if len(tasks) > 1 and any(catalog.BY_ID[each.check].timed or each.taken for each in tasks):
            return False
        specs = [*(spec for _, held in self._running for spec in held), *self._specs(task)]
        if gpus := [gpu for spec in specs for gpu in spec.gpus]:
            return len(set(gpus)) == len(gpus)
        return len(tasks) == 1 or sum(len(spec.ranks) for spec in specs) <= most_workers

    def start(self, task: Task, most_workers: int) -> "asyncio.Task[Trial]":
        self._running.append((task, specs := self._specs(task)))
        reuse = Reuse(
            most_requests=1 if task.taken else math.inf,  # XLA never gives back what it has filled
            most_workers=math.inf if self._has_cards else most_workers,
        )
        return asyncio.create_task(self._run(task, specs, reuse))

    async def _run(self, task: Task, specs: list[WorkerSpec], reuse: Reuse) -> Trial:
        started = time.monotonic()
        try:
            outcomes, _ = await self._pool.run(
                specs, lambda rank: Assignment(task, rank, self._folders), reuse, task
            )
        finally:
            self._running.remove((task, specs))
        self._has_broken_down |= not none_broke_down(outcomes)
        return Trial(task, outcomes, time.monotonic() - started)

    def _specs(self, task: Task) -> list[WorkerSpec]:
        between = catalog.between(task)
        changes = for_experiment(task.changes, self._pool.environment)
        if between is None:
            return [WorkerSpec((self._held(task) if self._has_cards else (),), changes)]
        # Each process has all the virtual devices, so the same processes serve any groups of them.
        ranks = tuple(tuple(sorted(group)) if self._has_cards else () for group in task.groups)
        # NCCL can connect running workers, so the same ones serve one pair after another.
        if self._has_cards and between == "transport":
            return [WorkerSpec((rank,), changes) for rank in self._widened(task, ranks)]
        return [WorkerSpec(ranks, changes)]

    def _widened(self, task: Task, ranks: Groups) -> Groups:
        """Reuses the two pipeline stages' workers for the p2p pairs at the quick level.

        It stops doing so after a hang or a crash, as a bad card would also fail healthy pairs.
        """
        is_planned = (task.level, task.purpose) == ("quick", "check")
        is_planned &= task.check in (catalog.P2P_PAIRS, catalog.TWO_WAY)
        if is_planned and not self._has_broken_down:
            for meshes in two_meshes(self._topology):
                for held in (meshes, meshes[::-1]):
                    if all(set(rank) <= set(mesh) for rank, mesh in zip(ranks, held, strict=True)):
                        return held
        return ranks

    def _held(self, task: Task) -> Devices:
        """Returns the GPUs that the task's worker opens.

        Checks and repeats open all that a job could, to avoid restarts. Other experiments open only
        their own, so that they can run side by side.
        """
        if task.purpose != "check" and not task.repeat:
            return tuple(sorted(task.devices))
        check = catalog.BY_ID[task.check]
        if check.moves_only and check.crosses_models and not check.compiles:
            return self._gpus
        # From 0.11.2, JAX compiles every program for the capability of the process's first GPU.
        fitting = (gpus for gpus in self._topology.capabilities if set(task.devices) <= set(gpus))
        return tuple(gpu for gpu in next(fitting, self._gpus) if gpu in self._gpus)


class CardRunner:
    """Asks NVML after each breakdown whether a card has gone, or another job is on it."""

    def __init__(self, runner: TaskRunner, machine: Machine, watcher: Watcher) -> None:
        self._runner, self._node, self._watcher = runner, machine.node, watcher
        self._cards = machine.node.gpus[: len(machine.devices)]
        self._lost: set[int] = set()

    def has_room(self, task: Task, most_workers: int) -> bool:
        return self._runner.has_room(task, most_workers)

    def start(self, task: Task, most_workers: int) -> "asyncio.Task[Trial]":
        if missing := tuple(device for device in task.devices if device in self._lost):
            return asyncio.create_task(_not_started(task, missing))
        running = self._runner.start(task, most_workers)
        return asyncio.create_task(self._judge(running, set(self._lost)))

    async def _judge(self, running: Awaitable[Trial], lost_before: set[int]) -> Trial:
        trial = await running
        if _has_broken_down(trial):
            self._lost.update(lost.gone(self._cards, await survey_every_card(self._watcher)))
            if since := tuple(sorted(self._lost - lost_before)):
                self._runner.leave_out(since)
                return lost.broken_by(trial, since)
        trial = self._excused(trial)
        if _has_broken_down(trial) and other_jobs.ran_out_of_memory(trial.outcomes):
            self._node = other_jobs.with_newcomers(self._node, await survey_node(self._watcher))
            return self._excused(trial)
        return trial

    def _excused(self, trial: Trial) -> Trial:
        return other_jobs.excused(trial, dict(enumerate(self._node.gpus)))


def _has_broken_down(trial: Trial) -> bool:
    return any(each.ending != "interrupted" for each in trial.breakdowns)


async def _not_started(task: Task, missing: Devices) -> Trial:
    broke = Breakdown("raised", "the card has gone", Phase("start a worker", "start"))
    return lost.broken_by(Trial(task, (Outcome((), broke),)), missing)
