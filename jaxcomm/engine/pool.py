"""Hands tasks to workers. A healthy worker is reused; one that broke down never is."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from jaxcomm.core import catalog
from jaxcomm.core.events import Phase
from jaxcomm.core.faults import Fault
from jaxcomm.core.task import Task
from jaxcomm.core.topology import Topology
from jaxcomm.core.trial import Outcome, Trial
from jaxcomm.core.wire import Assignment, StartBackend
from jaxcomm.engine.environment import for_experiment
from jaxcomm.engine.local import ForkServer
from jaxcomm.engine.placement import WorkerSpec, seats_for
from jaxcomm.engine.process import Process
from jaxcomm.engine.watch import Watcher

_EXIT_SECONDS = 10.0


@dataclass(frozen=True, eq=False)
class WorkerGroup:
    """The workers in a seat. They were started together, and end together."""

    seat: WorkerSpec
    workers: tuple[Process, ...]


class Pool:
    def __init__(
        self, environment: Mapping[str, str], faults: tuple[Fault, ...], watcher: Watcher
    ) -> None:
        self._environment, self._faults, self._watcher = environment, faults, watcher
        self._template: ForkServer | None = None
        self._imported = Outcome()
        self._template_lock = asyncio.Lock()
        self._ordinals: tuple[int, ...] = ()
        self._topology = Topology((), "cpu")
        self._live: list[WorkerGroup] = []
        self._idle: list[WorkerGroup] = []
        self._dying: list[WorkerGroup] = []
        self._running: list[Task] = []

    async def import_jax(self) -> Outcome:
        """Sees that there is a template to fork workers from. This touches no device."""
        async with self._template_lock:
            if self._template and (self._template.gone or self._template.is_stopped()):
                self._drop_template()
            if self._template is None:
                self._template = ForkServer("engine.worker.fork_server", self._environment)
                phase = Phase("start Python", "import")
                self._imported = await self._watcher.follow_one(self._template, phase)
                if self._imported.breakdown:
                    self._drop_template()
            return self._imported

    async def discover(self) -> Outcome:
        """Starts the first worker, which finds the devices."""
        group, (outcome,) = await self._start(WorkerSpec())
        self._idle = [group] if group else []
        return replace(outcome, log=self._imported.log + outcome.log)

    def use(self, topology: Topology, ordinals: tuple[int, ...]) -> None:
        """Follows `discover`. `ordinals` has one for each position, be it in the site or not."""
        self._topology, self._ordinals = topology, ordinals
        if topology.platform == "gpu":
            (first,) = self._live
            self._live = [WorkerGroup(WorkerSpec((topology.devices,)), first.workers)]
            self._idle = list(self._live)
            # After a gap in its ordinals, JAX 0.11.2 can compile nothing.
            if [ordinals[gpu] for gpu in topology.devices] != list(range(len(topology.devices))):
                self._retire(self._live[0])

    def has_room(self, task: Task, most_workers: int) -> bool:
        """Whether it can start now. `most_workers` limits the processes on virtual devices."""
        tasks = [*self._running, task]
        if len(tasks) > 1 and any(catalog.BY_ID[each.check].timed for each in tasks):
            return False
        seats = [seat for each in tasks for seat in seats_for(each, self._topology)]
        if self._topology.platform == "gpu":
            return len({gpu for seat in seats for gpu in seat.gpus}) == sum(
                len(s.gpus) for s in seats
            )
        return len(tasks) == 1 or sum(len(seat.ranks) for seat in seats) <= most_workers

    def start(self, task: Task, most_workers: int) -> "asyncio.Task[Trial]":
        self._running.append(task)
        return asyncio.create_task(self._run(task, most_workers))

    def close(self) -> None:
        for group in list(self._live):
            self._retire(group)
        self._drop_template()

    async def _run(self, task: Task, most_workers: int) -> Trial:
        started, seats = time.monotonic(), seats_for(task, self._topology)
        try:
            taken = await asyncio.gather(*(self._occupy(seat, most_workers) for seat in seats))
            groups = [group for group, _ in taken if group]
            outcomes = tuple(outcome for _, of_seat in taken for outcome in of_seat)
            if len(groups) == len(seats):
                workers = [worker for group in groups for worker in group.workers]
                for rank, worker in enumerate(workers):
                    worker.send(Assignment(task, rank))
                phase = Phase("take up the check", "host")
                outcomes = await self._watcher.follow(workers, phase, task)
            for group in groups:
                if any(outcome.breakdown for outcome in outcomes):
                    self._retire(group)
                else:
                    self._idle.append(group)
            return Trial(task, outcomes, time.monotonic() - started)
        finally:
            self._running.remove(task)

    async def _occupy(
        self, seat: WorkerSpec, most_workers: int
    ) -> tuple[WorkerGroup | None, tuple[Outcome, ...]]:
        for group in self._idle:
            if group.seat == seat:
                self._idle.remove(group)
                return group, (Outcome(),) * len(group.workers)
        for group in list(self._idle):
            workers = len(seat.ranks) + sum(len(each.workers) for each in self._live)
            if seat.excludes(group.seat) or (
                self._topology.platform == "cpu" and workers > most_workers
            ):
                self._retire(group)
        # Only the end of a process frees its GPUs. One that is stuck in the driver never ends.
        give_up = time.monotonic() + _EXIT_SECONDS
        while time.monotonic() < give_up and not self._watcher.cancellation.reason:
            self._dying = [c for c in self._dying if any(w.is_running() for w in c.workers)]
            if not any(seat.excludes(group.seat) for group in self._dying):
                break
            await asyncio.sleep(0.01)
        return await self._start(seat)

    async def _start(self, seat: WorkerSpec) -> tuple[WorkerGroup | None, tuple[Outcome, ...]]:
        imported = await self.import_jax()
        if self._template is None:
            return None, (imported,)
        group = WorkerGroup(seat, tuple(self._template.fork() for _ in seat.ranks))
        self._live.append(group)
        changes = for_experiment(seat.changes, self._environment)
        for rank, worker in enumerate(group.workers):
            worker.send(StartBackend(self._faults, self._ordinals, seat.ranks, rank, changes))
        outcomes = await self._watcher.follow(group.workers, Phase("start a worker", "start"))
        if any(outcome.breakdown for outcome in outcomes):
            self._retire(group)
            return None, outcomes
        return group, outcomes

    def _retire(self, group: WorkerGroup) -> None:
        if group in self._idle:
            self._idle.remove(group)
        self._live.remove(group)
        self._dying.append(group)
        for worker in group.workers:
            worker.kill()

    def _drop_template(self) -> None:
        for group in list(self._idle):
            self._retire(group)
        if self._template:
            self._template.kill()
            self._template = None
