"""Hands tasks to workers. A healthy worker is reused; one that broke down never is."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from jaxcomm.core import catalog
from jaxcomm.core.events import Phase
from jaxcomm.core.faults import Fault
from jaxcomm.core.task import Task
from jaxcomm.core.topology import Site
from jaxcomm.core.trial import Outcome, Trial
from jaxcomm.core.wire import Assignment, StartBackend
from jaxcomm.engine.environment import for_experiment
from jaxcomm.engine.local import Template
from jaxcomm.engine.placement import Seat, seats_for
from jaxcomm.engine.process import Process
from jaxcomm.engine.watch import Watcher

_EXIT_SECONDS = 10.0


@dataclass(frozen=True, eq=False)
class _Crew:
    """The workers in a seat. They were started together, and end together."""

    seat: Seat
    workers: tuple[Process, ...]


class Pool:
    def __init__(
        self, environment: Mapping[str, str], faults: tuple[Fault, ...], watcher: Watcher
    ) -> None:
        self._environment, self._faults, self._watcher = environment, faults, watcher
        self._template: Template | None = None
        self._imported = Outcome()
        self._template_lock = asyncio.Lock()
        self._ordinals: tuple[int, ...] = ()
        self._site = Site((), "cpu")
        self._live: list[_Crew] = []
        self._idle: list[_Crew] = []
        self._dying: list[_Crew] = []
        self._running: list[Task] = []

    async def import_jax(self) -> Outcome:
        """Sees that there is a template to fork workers from. This touches no device."""
        async with self._template_lock:
            if self._template and (self._template.gone or self._template.is_stopped()):
                self._drop_template()
            if self._template is None:
                self._template = Template("engine.worker.fork_server", self._environment)
                phase = Phase("start Python", "import")
                self._imported = await self._watcher.follow_one(self._template, phase)
                if self._imported.breakdown:
                    self._drop_template()
            return self._imported

    async def discover(self) -> Outcome:
        """Starts the first worker, which finds the devices."""
        crew, (outcome,) = await self._start(Seat())
        self._idle = [crew] if crew else []
        return replace(outcome, log=self._imported.log + outcome.log)

    def use(self, site: Site, ordinals: tuple[int, ...]) -> None:
        """Follows `discover`. `ordinals` has one for each position, be it in the site or not."""
        self._site, self._ordinals = site, ordinals
        if site.platform == "gpu":
            (first,) = self._live
            self._live = [_Crew(Seat((site.devices,)), first.workers)]
            self._idle = list(self._live)
            # After a gap in its ordinals, JAX 0.11.2 can compile nothing.
            if [ordinals[gpu] for gpu in site.devices] != list(range(len(site.devices))):
                self._retire(self._live[0])

    def has_room(self, task: Task, most_workers: int) -> bool:
        """Whether it can start now. `most_workers` limits the processes on virtual devices."""
        tasks = [*self._running, task]
        if len(tasks) > 1 and any(catalog.BY_ID[each.check].timed for each in tasks):
            return False
        seats = [seat for each in tasks for seat in seats_for(each, self._site)]
        if self._site.platform == "gpu":
            return len({gpu for seat in seats for gpu in seat.gpus}) == sum(
                len(s.gpus) for s in seats
            )
        return len(tasks) == 1 or sum(len(seat.ranks) for seat in seats) <= most_workers

    def start(self, task: Task, most_workers: int) -> "asyncio.Task[Trial]":
        self._running.append(task)
        return asyncio.create_task(self._run(task, most_workers))

    def close(self) -> None:
        for crew in list(self._live):
            self._retire(crew)
        self._drop_template()

    async def _run(self, task: Task, most_workers: int) -> Trial:
        started, seats = time.monotonic(), seats_for(task, self._site)
        try:
            taken = await asyncio.gather(*(self._occupy(seat, most_workers) for seat in seats))
            crews = [crew for crew, _ in taken if crew]
            outcomes = tuple(outcome for _, of_seat in taken for outcome in of_seat)
            if len(crews) == len(seats):
                workers = [worker for crew in crews for worker in crew.workers]
                for rank, worker in enumerate(workers):
                    worker.send(Assignment(task, rank))
                phase = Phase("take up the check", "host")
                outcomes = await self._watcher.follow(workers, phase, task)
            for crew in crews:
                if any(outcome.breakdown for outcome in outcomes):
                    self._retire(crew)
                else:
                    self._idle.append(crew)
            return Trial(task, outcomes, time.monotonic() - started)
        finally:
            self._running.remove(task)

    async def _occupy(
        self, seat: Seat, most_workers: int
    ) -> tuple[_Crew | None, tuple[Outcome, ...]]:
        for crew in self._idle:
            if crew.seat == seat:
                self._idle.remove(crew)
                return crew, (Outcome(),) * len(crew.workers)
        for crew in list(self._idle):
            workers = len(seat.ranks) + sum(len(each.workers) for each in self._live)
            if seat.excludes(crew.seat) or (
                self._site.platform == "cpu" and workers > most_workers
            ):
                self._retire(crew)
        # Only the end of a process frees its GPUs. One that is stuck in the driver never ends.
        give_up = time.monotonic() + _EXIT_SECONDS
        while time.monotonic() < give_up and not self._watcher.halt.reason:
            self._dying = [c for c in self._dying if any(w.is_running() for w in c.workers)]
            if not any(seat.excludes(crew.seat) for crew in self._dying):
                break
            await asyncio.sleep(0.01)
        return await self._start(seat)

    async def _start(self, seat: Seat) -> tuple[_Crew | None, tuple[Outcome, ...]]:
        imported = await self.import_jax()
        if self._template is None:
            return None, (imported,)
        crew = _Crew(seat, tuple(self._template.fork() for _ in seat.ranks))
        self._live.append(crew)
        changes = for_experiment(seat.changes, self._environment)
        for rank, worker in enumerate(crew.workers):
            worker.send(StartBackend(self._faults, self._ordinals, seat.ranks, rank, changes))
        outcomes = await self._watcher.follow(crew.workers, Phase("start a worker", "start"))
        if any(outcome.breakdown for outcome in outcomes):
            self._retire(crew)
            return None, outcomes
        return crew, outcomes

    def _retire(self, crew: _Crew) -> None:
        if crew in self._idle:
            self._idle.remove(crew)
        self._live.remove(crew)
        self._dying.append(crew)
        for worker in crew.workers:
            worker.kill()

    def _drop_template(self) -> None:
        for crew in list(self._idle):
            self._retire(crew)
        if self._template:
            self._template.kill()
            self._template = None
