"""Runs a burn: a worker for each GPU model, an NVML monitor, and experiments after a failure."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxcomm.checks.burn import health, judge
from jaxcomm.checks.burn.events import MOST_SAMPLES
from jaxcomm.checks.schedule import Schedule
from jaxcomm.core import catalog, plan
from jaxcomm.core.events import Outcome, Sample, Trial
from jaxcomm.core.node import Machine
from jaxcomm.core.options import Options
from jaxcomm.core.report import Finding, Result
from jaxcomm.core.task import Task
from jaxcomm.core.topology import Topology
from jaxcomm.engine.watch import Watcher
from jaxcomm.node.events import Monitor, Reading
from jaxcomm.node.run import monitoring, survey

# By default XLA uses only 75% of a card. It refuses to have both of these variables set.
_ALL_MEMORY = (("XLA_CLIENT_MEM_FRACTION", None), ("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.97"))
_FOR_A_LAST_XID = 2.0  # seconds
_RARER = "Corruption that is rarer than this burn could show, or that needs other data or programs."


@dataclass(frozen=True)
class Burnt:
    results: Sequence[Result] = ()
    findings: Sequence[Finding] = ()
    not_tested: Sequence[str] = ()
    samples: Sequence[Sample] = ()


async def burn(
    checks: Sequence[str],
    topology: Topology,
    options: Options,
    machine: Machine,
    schedule: Schedule,
    watcher: Watcher,
) -> Burnt:
    """Runs and judges the burn. Any follow-up experiments go into the schedule's history."""
    seconds = options.burn or 0.0
    cards = [
        (n, machine.node.gpus[n].index) for n in topology.devices if topology.platform.has_cards
    ]
    known = tuple((position, index) for position, index in cards if index is not None)
    watches = catalog.BURN_HEALTH in checks and known
    request = Monitor(known, seconds / MOST_SAMPLES)
    async with monitoring(request, watcher) if watches else contextlib.nullcontext() as monitor:
        trials = await _load(checks, topology, options, schedule)
        if monitor and any(t.breakdowns for t in trials) and not watcher.cancellation.reason:
            await asyncio.sleep(_FOR_A_LAST_XID)
    watched = monitor.result() if monitor else Outcome()
    results, findings, gaps = judge.judge(
        checks, trials, machine, options.rerun_command, options.min_tflops
    )
    samples = [sample for trial in trials for sample in trial.events_of(Sample)]
    if catalog.BURN_HEALTH in checks:
        after = await survey(watcher.quiet) if watches and not watcher.cancellation.reason else None
        loaded_until = {sample.device: sample.seconds for sample in samples}  # the last of each
        result, found, unknown = health.judge(machine.node, after, watched, loaded_until)
        results, findings, gaps = [*results, result], [*findings, *found], [*gaps, *unknown]
    samples += [
        Sample("temperature", each.device, each.at, each.temperature)
        for each in watched.events_of(Reading)
        if each.temperature is not None
    ]
    if options.diagnose and any(found.suspects for found in findings):
        on_gpus = (catalog.USED_AT_ONCE, catalog.SIZES, catalog.NCCL_PROBE)
        ids = (catalog.DEVICE_PROBE, *catalog.LINK_PROBES, *on_gpus * topology.platform.uses_nccl)
        probes = [catalog.BY_ID[id_] for id_ in ids]
        seed = options.seed + 1  # not as before the load
        apart = replace(topology, apart=len(topology.models) > 1)
        tasks = [t for check in probes for t in plan.tasks_for(check, apart, seed, "narrowed")]
        await schedule.run_also(tasks, apart)
    if len(topology.like_groups) > 1 and not options.accept:
        gaps.append("Collectives between devices of different models: use jaxcomm check.")
    start = min((sample.seconds for sample in samples), default=0.0)
    samples = [replace(each, seconds=round(each.seconds - start, 2)) for each in samples]
    return Burnt(results, findings, [*gaps, _RARER], samples)


async def _load(
    checks: Sequence[str], topology: Topology, options: Options, schedule: Schedule
) -> list[Trial]:
    changes = _ALL_MEMORY if topology.platform.has_cards else ()
    # A "narrowed" task holds only its own GPUs, so all models can run at once.
    task = Task(checks[0], (), options.seed, purpose="narrowed", changes=changes)
    task = replace(task, seconds=options.burn or 0.0, parts=tuple(checks))
    groups = topology.like_groups
    trials = await asyncio.gather(
        *(schedule.runner.start(replace(task, groups=(group,)), len(groups)) for group in groups)
    )
    for trial in trials:
        schedule.journal.keep(trial.task.check, trial.outcomes, trial.task)
    return trials
