"""The order of what needs devices: checks with their diagnosis, a soak, the search for cures."""

import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from jaxcomm.checks.schedule import Schedule
from jaxcomm.core import catalog, causes, plan
from jaxcomm.core.catalog import Check
from jaxcomm.core.node import Machine
from jaxcomm.core.options import Options
from jaxcomm.core.task import Task
from jaxcomm.core.topology import Topology
from jaxcomm.core.trial import Trial
from jaxcomm.diagnosis import mixed, speed
from jaxcomm.diagnosis.blame import Attribution
from jaxcomm.diagnosis.cures import CureSearch
from jaxcomm.diagnosis.observations import failures_in

_REMEASUREMENTS = 3  # of a link that seems slow


async def run_programs(
    checks: list[Check],
    topology: Topology,
    options: Options,
    machine: Machine,
    schedule: Schedule,
    rerun_on_cpu: Callable[[Task], Awaitable[Trial | None]],
) -> None:
    """All that they show goes into the schedule's history."""
    history, soak_until = schedule.history, time.monotonic() + (options.soak or 0)
    mesh = [check for check in checks if check.id == catalog.MIXED_MESH]
    await schedule.run(mesh, topology, options.seed)
    # Where the chosen checks did not ask XLA, their experiments must not meet its refusal.
    apart = history.refusal is not None if mesh else len(topology.models) > 1
    topology, checks = replace(topology, apart=apart), [c for c in checks if c not in mesh]
    await schedule.run(checks, topology, options.seed)
    if history.refusal and mixed.may_be_a_bad_link(history.refusal):
        await schedule.run_also(_on_every_link(topology, options.seed), topology)
    for _ in range(_REMEASUREMENTS):
        slow = [each.task for each in speed.link_speeds(history.trials, machine) if each.is_slow]
        await schedule.experiment([replace(task, purpose="narrowed") for task in slow])
    if options.soak:
        await schedule.soak(checks, topology, options.seed, soak_until)
    if not options.diagnose:
        return
    # A planted fault may yield to any setting, even one that means nothing to this platform.
    search = CureSearch(
        topology, machine, history, os.environ, schedule.experiment, bool(options.inject)
    )
    for attribution in history.attributions():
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
    """Where no card is to blame, a rerun on virtual devices tells which backend has the bug."""
    blameless = causes.of(attribution.cause).wrong_values and not attribution.culprits
    computes = not catalog.BY_ID[attribution.failures[0].task.check].moves_only
    return blameless and computes and not machine.platform.virtual
