"""Hands cases to workers, side by side on CPU devices and one at a time on GPUs."""

import asyncio
import os
import sys
from dataclasses import replace

from jaxcomm.core.events import Backend, Device, Fact
from jaxcomm.core.mixed_gpus import like_groups
from jaxcomm.core.node import Node
from jaxcomm.core.options import MAX_VIRTUAL_DEVICES, Options
from jaxcomm.core.report import Report
from jaxcomm.core.task import EnvOverrides
from jaxcomm.core.trial import Outcome
from jaxcomm.core.wire import Examine, Preload
from jaxcomm.diagnosis import mixed
from jaxcomm.engine import environment
from jaxcomm.engine.local import LocalWorkers
from jaxcomm.engine.pool import Outcomes, Reuse, WorkerPool, WorkerSpec
from jaxcomm.engine.watch import Watcher
from jaxcomm.node import host
from jaxcomm.node.rules.vetting import HostResults
from jaxcomm.node.run import survey
from jaxcomm.verification.cases import Judged, judge_case

_MOST_LANES = 16
# JAX keeps something of every program that it has compiled.
_CASES_PER_WORKER = 400
_PRELOAD = Preload(("numpy", "jax"), "verification.programs.worker")  # bisect installs no more


class CaseRunner:
    """Generated cases share workers. Any other case gets a fresh one."""

    def __init__(self, options: Options, watcher: Watcher, python: str = sys.executable) -> None:
        self._options, self._watcher = options, watcher
        self._settings = self._environment(options.devices)
        self._local = LocalWorkers(_PRELOAD, self._settings, watcher, python)
        self._pool = WorkerPool(watcher, self._local)
        self._lanes = asyncio.Semaphore(1)
        self._reuse = Reuse(_is_still_sound, _CASES_PER_WORKER)
        self._spec = WorkerSpec(takes_all=True)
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
                survey(self._settings, True, self._watcher), self._local.prepare()
            )
        startup = await self._pool.discover()
        backend, node = host.backend_of(startup), host.node_of(surveyed)
        demands = host.Requirements(options.platform, None)
        report = host.describing(report, node, backend)
        vetting = host.judge_start(
            report.node if surveyed.events else Node(), surveyed, startup, demands
        )
        if backend is None or not host.may_run_programs(vetting, backend):
            return _refused(report, vetting)
        self.backend = backend
        if backend.platform == "cpu":
            lanes = min(environment.usable_cores(), _MOST_LANES)
            self._lanes, self._spec = asyncio.Semaphore(lanes), WorkerSpec()
            self._reuse = replace(self._reuse, most_workers=lanes)
            self._pool.adopt(self._spec)
        elif not backend.foreign:
            group = like_groups(mixed.cards_of(report))[0] if one_model else None
            chosen = tuple(backend.devices[n] for n in group) if group else backend.devices
            self._limit_to(chosen, host.with_every_gpu(backend, node).devices)
            report = host.describing(report, node, replace(backend, devices=chosen))
        return report

    def _limit_to(self, chosen: tuple[Device, ...], visible: tuple[Device, ...]) -> None:
        others = [device for device in visible if device not in chosen]
        if others or chosen[-1].ordinal >= len(chosen):
            ordinals = tuple(device.ordinal for device in (*chosen, *others))
            self._spec = WorkerSpec((tuple(range(len(chosen))),))
            self._pool.adopt(None, ordinals)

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
        self._pool.close()

    def _environment(self, devices: int) -> dict[str, str]:
        return environment.for_workers(os.environ, devices, self._options.platform == "cpu")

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


def _refused(report: Report, vetting: HostResults) -> Report:
    results = tuple(r for r in vetting.results if r.status in ("fail", "error"))
    ids = {result.id for result in results}
    findings = tuple(found for found in vetting.findings if found.checks[0] in ids)
    return replace(report, results=results, findings=findings)
