"""Hands cases to workers, side by side on CPU devices and one at a time on GPUs."""

import asyncio
from dataclasses import replace

from jaxcomm.core.events import Fact
from jaxcomm.core.machine import Machine
from jaxcomm.core.options import MAX_VIRTUAL_DEVICES, Options
from jaxcomm.core.task import Devices, EnvOverrides
from jaxcomm.core.trial import Outcome
from jaxcomm.engine import environment
from jaxcomm.engine.interpreter import Interpreter
from jaxcomm.engine.local import LocalWorkers
from jaxcomm.engine.pool import Outcomes, Reuse, WorkerPool, WorkerSpec
from jaxcomm.engine.requests import Preload
from jaxcomm.engine.watch import Watcher
from jaxcomm.node.devices import Requirements, limited_to, topology_of
from jaxcomm.node.rules.vetting import HostResults
from jaxcomm.node.run import start_node
from jaxcomm.verification.cases import Judged, judge_case, resumption
from jaxcomm.verification.events import Examine

_MOST_LANES = 16
_MOST_WORKERS_OF_A_SEARCH = 24
# JAX keeps something of every program that it has compiled.
_CASES_PER_WORKER = 400
_PRELOAD = Preload(("numpy", "jax"), "verification.programs.worker")  # bisect installs no more


class CaseRunner:
    """Generated cases share workers. Any other case gets a fresh one."""

    def __init__(self, options: Options, watcher: Watcher, python: Interpreter | None = None):
        self._options, self._watcher, self._python = options, watcher, python or Interpreter()
        self._settings = self._environment(options.devices)
        self._local = LocalWorkers(_PRELOAD, self._settings, watcher, self._python.path)
        self._pool = WorkerPool(watcher, self._local)
        self._lanes = asyncio.Semaphore(1)
        self._reuse = Reuse(_is_still_sound, _CASES_PER_WORKER)
        self._spec = WorkerSpec(takes_all=True)
        self.machine = Machine()

    async def start(self, one_model: bool = False) -> HostResults | None:
        """Finds the machine. Returns the host's failures, if they leave no case able to run.

        With `one_model`, cases get only the largest group of like GPUs.
        """
        needs = Requirements(self._options.platform, None)
        start = await start_node(self._pool, self._local, self._watcher, needs, not needs.cpu_only)
        machine = self.machine = start.machine
        if not start.may_run_programs:
            results = [r for r in start.judged.results if r.status in ("fail", "error")]
            ids = {result.id for result in results}
            return HostResults(results, [f for f in start.judged.findings if f.checks[0] in ids])
        if machine.platform.virtual:
            lanes = min(environment.usable_cores(), _MOST_LANES)
            self._lanes, self._spec = asyncio.Semaphore(lanes), WorkerSpec()
            self._reuse = replace(self._reuse, most_workers=lanes)
            self._pool.adopt(self._spec)
        elif machine.platform.has_cards:
            topology = topology_of(machine)
            self._limit_to(topology.like_groups[0] if one_model else topology.devices)
        return None

    def _limit_to(self, positions: Devices) -> None:
        chosen = [self.machine.devices[position] for position in positions]
        others = [device for device in self.machine.devices if device not in chosen]
        if others or chosen[-1].ordinal >= len(chosen):
            self._spec = WorkerSpec((tuple(range(len(chosen))),))
            self._pool.adopt(None, tuple(device.ordinal for device in (*chosen, *others)))
            self.machine = limited_to(self.machine, chosen)

    async def examine(self, id_: str, case: Examine) -> Judged | None:
        """None where the run ended before the case could start."""
        async with self._lanes:
            if self._watcher.cancellation.reason:
                return None
            case = replace(case, searches=self._options.diagnose and not case.exactly)
            changes: EnvOverrides = ()
            outcome, seconds = await self._run(case)
            needed = next(
                (f.value for f in outcome.events_of(Fact) if f.key == "devices needed"), 0
            )
            if self.machine.platform.virtual and 0 < needed <= MAX_VIRTUAL_DEVICES:
                changes = tuple(self._environment(needed).items() - self._settings.items())
                outcome, seconds = await self._run(case, changes)
            outcomes = [outcome]
            while case.searches and len(outcomes) < _MOST_WORKERS_OF_A_SEARCH:
                if self._watcher.cancellation.reason or not (resume := resumption(outcomes)):
                    break
                outcomes.append((await self._run(replace(case, resume=resume), changes))[0])
        return judge_case(id_, outcomes, seconds, self.machine, has_file=case.source is None)

    def close(self) -> None:
        self._pool.close()

    def _environment(self, devices: int) -> dict[str, str]:
        user = {**environment.for_large_arrays(), **self._python.environment()}
        return environment.for_workers(user, devices, self._options.cpu_only)

    async def _run(self, case: Examine, changes: EnvOverrides = ()) -> tuple[Outcome, float]:
        shared = case.exactly and not changes
        reuse = self._reuse if shared else replace(self._reuse, most_requests=1)
        spec = replace(self._spec, changes=changes)
        (outcome,), seconds = await self._pool.run([spec], lambda _: case, reuse)
        return outcome, seconds


def _is_still_sound(outcomes: Outcomes) -> bool:
    """An error from the compiler leaves a worker so."""
    broke = outcomes[0].breakdown
    return not broke or (broke.ending == "raised" and broke.phase.kind != "connect")
