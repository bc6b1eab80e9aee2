"""The part of a run that needs devices: checks, their diagnosis, and the search for cures."""

import os
import time
from dataclasses import replace

from jaxcomm.checks.runner import PRELOAD, TaskRunner
from jaxcomm.checks.schedule import Schedule
from jaxcomm.core import catalog
from jaxcomm.core.catalog import Check
from jaxcomm.core.options import Options
from jaxcomm.core.report import Report
from jaxcomm.core.topology import Topology
from jaxcomm.diagnosis import mixed, speed
from jaxcomm.diagnosis.advice import CureAttempt
from jaxcomm.diagnosis.blame import Attribution
from jaxcomm.diagnosis.cures import CureSearch
from jaxcomm.diagnosis.observations import failures_in
from jaxcomm.engine import environment
from jaxcomm.engine.local import LocalWorkers
from jaxcomm.engine.pool import WorkerPool
from jaxcomm.engine.watch import Watcher

_REMEASUREMENTS = 3  # of a link that seems slow


async def run_programs(
    checks: list[Check],
    topology: Topology,
    options: Options,
    report: Report,
    schedule: Schedule,
    watcher: Watcher,
) -> None:
    history, soak_until = schedule.history, time.monotonic() + (options.soak or 0)
    await schedule.run(
        [check for check in checks if check.id == mixed.MESH], topology, options.seed
    )
    # Where the chosen checks did not ask XLA, their experiments must not meet its refusal.
    was_asked = any(check.id == mixed.MESH for check in checks)
    topology = replace(
        topology, apart=history.refusal is not None if was_asked else len(topology.models) > 1
    )
    checks = [check for check in checks if check.id != mixed.MESH]
    await schedule.run(checks, topology, options.seed)
    for _ in range(_REMEASUREMENTS):
        slow = [
            measured.task
            for measured in speed.link_speeds(history.trials, report)
            if measured.is_slow
        ]
        await schedule.experiment([replace(task, purpose="narrowed") for task in slow])
    if options.soak:
        await schedule.soak(checks, topology, options.seed, soak_until)
    if not options.diagnose:
        return
    search = CureSearch(topology, report, history, os.environ, schedule.experiment)
    for attribution in history.attributions():
        if attempt := await search.find_cure(attribution):
            history.cure_attempts[attribution] = await _with_cpu_opinion(
                attempt, attribution, topology, watcher
            )


async def _with_cpu_opinion(
    attempt: CureAttempt, attribution: Attribution, topology: Topology, watcher: Watcher
) -> CureAttempt:
    """Where no card is to blame, a rerun on virtual devices tells which backend has the bug."""
    task = attribution.failures[0].task
    blameless = attribution.cause in ("compiler-bug", "wrong-result") and not attribution.culprits
    computes = not catalog.BY_ID[task.check].moves_only
    if topology.platform != "gpu" or not (blameless and computes) or watcher.cancellation.reason:
        return attempt
    devices = tuple(range(max(topology.devices) + 1))
    settings = environment.for_workers(os.environ, len(devices), cpu_only=True)
    pool = WorkerPool(watcher, LocalWorkers(PRELOAD, settings, watcher))
    try:
        if (await pool.discover()).breakdown:
            return attempt
        runner = TaskRunner(pool, Topology(devices, "cpu"), devices)
        trial = await runner.start(replace(task, purpose="cure", split=False), len(task.groups))
    finally:
        pool.close()
    return attempt if trial.breakdowns else replace(attempt, wrong_on_cpu=bool(failures_in(trial)))
