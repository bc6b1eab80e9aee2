"""Verifies case files in workers: side by side on CPU devices, and one at a time on GPUs."""

import asyncio
import os
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from jaxcomm.core.errors import UsageError
from jaxcomm.core.events import Outcome
from jaxcomm.core.node import Machine
from jaxcomm.core.options import MAX_VIRTUAL_DEVICES, Options
from jaxcomm.core.report import Report, Result
from jaxcomm.core.task import Devices, EnvOverrides
from jaxcomm.core.wire import Event
from jaxcomm.engine import environment
from jaxcomm.engine.environment import Interpreter
from jaxcomm.engine.local import LocalWorkers
from jaxcomm.engine.pool import Outcomes, Reuse, WorkerPool, WorkerSpec
from jaxcomm.engine.requests import Preload
from jaxcomm.engine.watch import Watcher
from jaxcomm.node.devices import Requirements, limited_to, topology_of
from jaxcomm.node.run import start_node
from jaxcomm.verification import cases
from jaxcomm.verification.cases import Judged, announcer, judge_case, resumption
from jaxcomm.verification.events import DevicesNeeded, Examine
from jaxcomm.verification.self_test import self_test

_MOST_LANES = 16
_MOST_DEVICES_TO_COMPILE_FOR = 1 << 14
_MOST_WORKERS_OF_A_SEARCH = 24
# JAX keeps something of every program that it has compiled.
_CASES_PER_WORKER = 400
RERUN_FLAGS = ("platform", "devices", "target", "allow")
_PRELOAD = Preload(("numpy", "jax"), "verification.programs.worker")  # bisect installs no more


class CaseRunner:
    """Runs cases in workers. Generated cases share workers, and any other gets a fresh one."""

    def __init__(
        self, options: Options, watcher: Watcher, python: Interpreter | None = None
    ) -> None:
        self._options, self._watcher, self._python = options, watcher, python or Interpreter()
        self._settings = self._environment(options.devices)
        self._local = LocalWorkers(
            _PRELOAD, self._settings, watcher, [*self._python.launcher, self._python.path]
        )
        self._pool = WorkerPool(watcher, self._local)
        self._lanes = asyncio.Semaphore(1)
        self._reuse = Reuse(_is_still_sound, _CASES_PER_WORKER)
        self._spec = WorkerSpec(takes_all=True)
        self.machine = Machine()
        self.untrusted: asyncio.Future[list[Judged]]  # what the self-test finds

    async def start(self, one_model: bool = False, in_haste: bool = False) -> list[Judged]:
        """Inspects the machine and runs the self-test. Returns the failures that block all cases.

        With `one_model`, cases get only the largest group of like GPUs. `in_haste`, they may
        start while the self-test runs, and count only if it leaves `untrusted` empty.
        """
        needs = Requirements(self._options.platform, None)
        testing = self_test(self._python.path, self._settings, self._watcher, watches=False)
        self.untrusted = asyncio.ensure_future(testing)
        start = await start_node(self._pool, self._local, self._watcher, needs, not needs.cpu_only)
        untrusted = [] if in_haste and start.may_run_programs else await self.untrusted
        machine = self.machine = start.machine
        if not start.may_run_programs:
            return [
                Judged(result, tuple(f for f in start.judged.findings if f.checks[0] == result.id))
                for result in start.judged.results
                if result.status in ("fail", "error")
            ]
        if machine.platform.virtual:
            lanes = min(environment.usable_cores(), _MOST_LANES)
            self._lanes, self._spec = asyncio.Semaphore(lanes), WorkerSpec()
            self._reuse = replace(self._reuse, most_workers=lanes)
            self._pool.adopt(self._spec)
        elif machine.platform.has_cards:
            topology = topology_of(machine)
            self._limit_to(topology.like_groups[0] if one_model else topology.devices)
        return untrusted

    def _limit_to(self, positions: Devices) -> None:
        chosen = [self.machine.devices[position] for position in positions]
        others = [device for device in self.machine.devices if device not in chosen]
        if others or chosen[-1].ordinal >= len(chosen):
            self._spec = WorkerSpec((tuple(range(len(chosen))),))
            self._pool.adopt(None, tuple(device.ordinal for device in (*chosen, *others)))
            self.machine = limited_to(self.machine, chosen)

    async def examine(self, id_: str, case: Examine) -> Judged | None:
        """Examines a case. Returns None if the run ended before the case could start."""
        async with self._lanes:
            if self._watcher.cancellation.reason:
                return None
            case = replace(case, searches=self._options.diagnose and not case.exactly)
            case = replace(case, keeps_values=self._options.keeps_values)
            if case.source is None:
                asked = self._options
                case = replace(
                    case, target=asked.target, measures=asked.measures, judges=asked.judges
                )
            changes: EnvOverrides = ()
            hear = Watcher.hear if case.source else announcer(id_, self._show)
            outcome, seconds = await self._run(case, changes, hear)
            needed = sum(each.count for each in outcome.events_of(DevicesNeeded))
            most = _MOST_DEVICES_TO_COMPILE_FOR if case.target else MAX_VIRTUAL_DEVICES
            if self.machine.platform.virtual and 0 < needed <= most:
                changes = tuple(self._environment(needed).items() - self._settings.items())
                outcome, seconds = await self._run(case, changes, hear)
            outcomes = [outcome]
            while case.searches and len(outcomes) < _MOST_WORKERS_OF_A_SEARCH:
                if self._watcher.cancellation.reason or not (resume := resumption(outcomes)):
                    break
                outcomes.append((await self._run(replace(case, resume=resume), changes, hear))[0])
        return judge_case(id_, outcomes, seconds, self.machine, has_file=case.source is None)

    def _show(self, cause: str, summary: str) -> None:
        def once_vouched_for(tested: asyncio.Future[list[Judged]]) -> None:
            if not (tested.cancelled() or tested.result()):
                self._watcher.progress.found(cause, summary)

        self.untrusted.add_done_callback(once_vouched_for)

    def close(self) -> None:
        self._pool.close()

    def _environment(self, devices: int) -> dict[str, str]:
        user = {**environment.for_large_arrays(), **self._python.environment()}
        user = (
            environment.for_a_target(user, self._options.cpu_only) if self._options.target else user
        )
        return environment.for_workers(user, devices, self._options.cpu_only)

    async def _run(
        self, case: Examine, changes: EnvOverrides, hear: Callable[[Event], None]
    ) -> tuple[Outcome, float]:
        shared = case.exactly and not changes
        reuse = self._reuse if shared else replace(self._reuse, most_requests=1)
        spec = replace(self._spec, changes=changes)
        (outcome,), seconds = await self._pool.run([spec], lambda _: case, reuse, hear=hear)
        return outcome, seconds


def _is_still_sound(outcomes: Outcomes) -> bool:
    """A worker can be reused after a compile error."""
    broke = outcomes[0].breakdown
    return not broke or (broke.ending == "raised" and broke.phase.kind != "connect")


def case_ids(paths: Sequence[str]) -> dict[str, str]:
    """Maps each case's id to its path. An id stays the same when the folder moves."""
    for path in paths:
        if not os.path.isfile(path) or not os.access(path, os.R_OK):
            what = "is not a readable file" if os.path.exists(path) else "does not exist"
            raise UsageError(f"the case {path!r} {what}")
    files = {Path(os.path.abspath(path)): path for path in paths}
    stems, root = Counter(file.stem for file in files), os.path.commonpath(list(files))
    return {
        f"verify.{file.stem if stems[file.stem] == 1 else file.relative_to(root)}": path
        for file, path in files.items()
    }


async def verify_cases(
    paths: dict[str, str], options: Options, watcher: Watcher, runner: CaseRunner | None = None
) -> Report:
    """Verifies case files. `paths` maps each case's id to its path."""
    invocation, runner = options.invocation("verify"), runner or CaseRunner(options, watcher)
    try:
        judged = await runner.start(in_haste=True)
        watcher.progress.begin(runner.machine, () if judged else list(paths))
        if not judged:
            every = [_verify(id_, path, options, runner, watcher) for id_, path in paths.items()]
            judged = await asyncio.gather(*every)
            judged = await runner.untrusted or judged
    finally:
        runner.close()
    return cases.conclude(invocation, runner.machine, judged, watcher.cancellation)


async def _verify(
    id_: str, path: str, options: Options, runner: CaseRunner, watcher: Watcher
) -> cases.Judged:
    judged = await runner.examine(id_, Examine(path))
    judged = judged or cases.Judged(
        Result(id_, "skip", f"interrupted by {watcher.cancellation.reason}")
    )
    if not await runner.untrusted:
        watcher.progress.finished(judged.result)
    rerun = shlex.join(["jaxcomm", "verify", path, *options.flags(*RERUN_FLAGS)])
    return judged.with_rerun(rerun)
