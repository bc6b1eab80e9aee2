"""Hands cases to workers, side by side on CPU devices and one at a time on GPUs."""

import asyncio
import os
import sys
import time
from dataclasses import dataclass, replace

from jaxcomm.core.events import Backend, Device, Fact, Phase
from jaxcomm.core.mixed_gpus import like_groups
from jaxcomm.core.node import Node
from jaxcomm.core.options import MAX_VIRTUAL_DEVICES, Options
from jaxcomm.core.report import Report
from jaxcomm.core.task import EnvOverrides
from jaxcomm.core.trial import Outcome
from jaxcomm.core.wire import Examine, StartBackend
from jaxcomm.diagnosis import mixed
from jaxcomm.engine import environment
from jaxcomm.engine.local import ForkServer, usable_cores
from jaxcomm.engine.process import Process
from jaxcomm.engine.watch import Watcher
from jaxcomm.node import host
from jaxcomm.node.rules.vetting import HostResults
from jaxcomm.node.run import survey
from jaxcomm.verification.cases import Judged, judge_case

_MOST_LANES = 16
# JAX keeps something of every program that it has compiled.
_CASES_PER_WORKER = 400
_EXIT_SECONDS = 10.0


@dataclass
class _Worker:
    process: Process
    cases: int = 0


class CaseRunner:
    """Generated cases share workers. Any other case gets a fresh one."""

    def __init__(self, options: Options, watcher: Watcher, python: str = sys.executable) -> None:
        self._options, self._watcher, self._python = options, watcher, python
        self._settings = self._environment(options.devices)
        self._template: ForkServer | None = None
        self._template_lock = asyncio.Lock()
        self._lanes = asyncio.Semaphore(1)
        self._idle: list[_Worker] = []
        self._request = StartBackend()
        self.backend: Backend | None = None

    async def start(self, report: Report, one_model: bool = False) -> Report:
        """Adds the devices to the report; or else why no case can run, as results and findings.

        With `one_model`, cases get only the largest group of like GPUs.
        """
        options = self._options
        if options.platform == "cpu":
            surveyed = Outcome()
        else:
            surveyed, _ = await asyncio.gather(
                survey(self._settings, True, self._watcher), self._import_jax()
            )
        worker, startup = await self._start_worker()
        backend, node = host.backend_of(startup), host.node_of(surveyed)
        demands = host.Requirements(options.platform, None)
        report = host.describing(report, node, backend)
        vetting = host.judge_start(
            report.node if surveyed.events else Node(), surveyed, startup, demands
        )
        if worker:
            self._idle.append(worker)
        if backend is None or not host.may_run_programs(vetting, backend):
            return _refused(report, vetting)
        self.backend = backend
        if backend.platform == "cpu":
            self._lanes = asyncio.Semaphore(min(usable_cores(), _MOST_LANES))
        elif not backend.foreign:
            group = like_groups(mixed.cards_of(report))[0] if one_model else None
            chosen = tuple(backend.devices[n] for n in group) if group else backend.devices
            await self._limit_to(chosen, host.with_every_gpu(backend, node).devices)
            report = host.describing(report, node, replace(backend, devices=chosen))
        return report

    async def _limit_to(self, chosen: tuple[Device, ...], visible: tuple[Device, ...]) -> None:
        others = [device for device in visible if device not in chosen]
        if others or chosen[-1].ordinal >= len(chosen):
            ordinals = tuple(device.ordinal for device in (*chosen, *others))
            self._request = StartBackend(ordinals=ordinals, ranks=(tuple(range(len(chosen))),))
            await self._retire(self._idle.pop())

    async def examine(self, id_: str, case: Examine) -> Judged | None:
        """None where the run ended before the case could start."""
        assert self.backend is not None
        async with self._lanes:
            if self._watcher.cancellation.reason:
                return None
            outcome, seconds = await self._run(case)
            needed = next(
                (f.value for f in outcome.events_of(Fact) if f.key == "devices needed"), 0
            )
            if self.backend.platform == "cpu" and 0 < needed <= MAX_VIRTUAL_DEVICES:
                changes = self._environment(needed).items() - self._settings.items()
                outcome, seconds = await self._run(case, tuple(changes))
        return judge_case(id_, outcome, seconds, self.backend.platform)

    def close(self) -> None:
        for worker in self._idle:
            worker.process.kill()
        if self._template:
            self._template.kill()

    def _environment(self, devices: int) -> dict[str, str]:
        return environment.for_workers(os.environ, devices, self._options.platform == "cpu")

    async def _run(self, case: Examine, changes: EnvOverrides = ()) -> tuple[Outcome, float]:
        worker = self._idle.pop() if self._idle else None
        if worker and (changes or (worker.cases and not case.exactly)):
            await self._retire(worker)
            worker = None
        if worker is None:
            worker, startup = await self._start_worker(changes)
            if worker is None:
                return startup, 0.0
        started = time.monotonic()
        worker.cases += 1
        worker.process.send(case)
        outcome = await self._watcher.follow_one(worker.process, Phase("take up the case", "host"))
        seconds, broke = time.monotonic() - started, outcome.breakdown
        # An error from the compiler leaves the worker sound.
        sound = not broke or (broke.ending == "raised" and broke.phase.kind != "connect")
        if case.exactly and sound and not changes and worker.cases < _CASES_PER_WORKER:
            self._idle.append(worker)
        else:
            await self._retire(worker)
        return outcome, seconds

    async def _retire(self, worker: _Worker) -> None:
        worker.process.kill()
        # Only the end of a process frees its GPUs.
        give_up = time.monotonic() + _EXIT_SECONDS
        on_gpus = self.backend is not None and self.backend.platform != "cpu"
        while on_gpus and worker.process.is_running() and time.monotonic() < give_up:
            if self._watcher.cancellation.reason:
                break
            await asyncio.sleep(0.01)

    async def _import_jax(self) -> Outcome:
        async with self._template_lock:
            if self._template and not self._template.gone:
                return Outcome()
            if self._template:
                self._template.kill()
            self._template = ForkServer(
                "verification.programs.case_template", self._settings, self._python
            )
            imported = await self._watcher.follow_one(
                self._template, Phase("start Python", "import")
            )
            if imported.breakdown:
                self._template.kill()
                self._template = None
            return imported

    async def _start_worker(self, changes: EnvOverrides = ()) -> tuple[_Worker | None, Outcome]:
        imported = await self._import_jax()
        if self._template is None:
            return None, imported
        process = self._template.fork()
        process.send(replace(self._request, changes=changes))
        startup = await self._watcher.follow_one(process, Phase("start a worker", "start"))
        if startup.breakdown:
            process.kill()
            return None, startup
        return _Worker(process), startup


def _refused(report: Report, vetting: HostResults) -> Report:
    results = tuple(r for r in vetting.results if r.status in ("fail", "error"))
    ids = {result.id for result in results}
    findings = tuple(found for found in vetting.findings if found.checks[0] in ids)
    return replace(report, results=results, findings=findings)
