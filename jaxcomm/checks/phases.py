"""The part of a run that needs devices: checks, their diagnosis, and the search for cures."""

import os
import time
from dataclasses import replace

from jaxcomm.checks.schedule import Schedule
from jaxcomm.core import catalog
from jaxcomm.core.catalog import Check
from jaxcomm.core.options import Options
from jaxcomm.core.report import Report
from jaxcomm.core.topology import Site
from jaxcomm.diagnosis import mixed, speed
from jaxcomm.diagnosis.advice import Treatment
from jaxcomm.diagnosis.blame import Charge
from jaxcomm.diagnosis.cures import CureSearch
from jaxcomm.diagnosis.observations import failures_in
from jaxcomm.engine import environment
from jaxcomm.engine.pool import Pool
from jaxcomm.engine.watch import Watcher

_REMEASUREMENTS = 3  # of a link that seems slow


async def run_programs(
    checks: list[Check],
    site: Site,
    options: Options,
    report: Report,
    schedule: Schedule,
    watcher: Watcher,
) -> None:
    case, soak_until = schedule.case, time.monotonic() + (options.soak or 0)
    await schedule.run([check for check in checks if check.id == mixed.MESH], site, options.seed)
    # Where the chosen checks did not ask XLA, their experiments must not meet its refusal.
    was_asked = any(check.id == mixed.MESH for check in checks)
    site = replace(site, apart=case.refusal is not None if was_asked else len(site.models) > 1)
    checks = [check for check in checks if check.id != mixed.MESH]
    await schedule.run(checks, site, options.seed)
    for _ in range(_REMEASUREMENTS):
        slow = [pace.task for pace in speed.paces(case.trials, report) if pace.is_slow]
        await schedule.experiment([replace(task, purpose="narrowed") for task in slow])
    if options.soak:
        await schedule.soak(checks, site, options.seed, soak_until)
    if not options.diagnose:
        return
    search = CureSearch(site, report, case, os.environ, schedule.experiment)
    for charge in case.charges():
        if treatment := await search.treat(charge):
            case.treatments[charge] = await _with_cpu_opinion(treatment, charge, site, watcher)


async def _with_cpu_opinion(
    treatment: Treatment, charge: Charge, site: Site, watcher: Watcher
) -> Treatment:
    """Where no card is to blame, a rerun on virtual devices tells which backend has the bug."""
    task = charge.failures[0].task
    blameless = charge.cause in ("compiler-bug", "wrong-result") and not charge.culprits
    computes = not catalog.BY_ID[task.check].moves_only
    if site.platform != "gpu" or not (blameless and computes) or watcher.halt.reason:
        return treatment
    pool = Pool(environment.for_workers(os.environ, max(site.devices) + 1, True), (), watcher)
    try:
        if (await pool.discover()).breakdown:
            return treatment
        trial = await pool.start(replace(task, purpose="cure", split=False), len(task.groups))
    finally:
        pool.close()
    return (
        treatment if trial.breakdowns else replace(treatment, wrong_on_cpu=bool(failures_in(trial)))
    )
