"""Surveys the node in a worker, since a call into a sick driver may never return."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, replace

from jaxcomm.core.conclusion import Invocation
from jaxcomm.core.node import Machine, Node
from jaxcomm.core.progress import Progress
from jaxcomm.core.report import Report
from jaxcomm.core.trial import Outcome
from jaxcomm.engine import environment, worker_logs
from jaxcomm.engine.cancellation import Cancellation
from jaxcomm.engine.local import LocalWorkers, ask_once
from jaxcomm.engine.pool import WorkerPool
from jaxcomm.engine.watch import Watcher
from jaxcomm.node import devices, host, inventory, other_jobs
from jaxcomm.node.events import Monitor, Survey
from jaxcomm.node.rules.vetting import HostResults


@dataclass(frozen=True)
class NodeStart:
    """What the survey and the start of JAX have shown."""

    machine: Machine
    judged: HostResults
    may_run_programs: bool
    survey: Outcome
    startup: Outcome


async def start_node(
    pool: WorkerPool,
    local: LocalWorkers,
    watcher: Watcher,
    needs: devices.Requirements,
    with_survey: bool = True,
) -> NodeStart:
    """Surveys the node while JAX is imported, before a worker of ours can look like a job."""
    quiet, surveyed = replace(watcher, progress=Progress()), Outcome()  # the import takes longer
    if with_survey:
        startup, surveyed = await asyncio.gather(
            local.prepare(), _survey(local.environment, not needs.cpu_only, quiet)
        )
    else:
        startup = await local.prepare()
    if not startup.breakdown:
        startup = await pool.discover()
    backend, mask = host.backend_of(startup), os.environ.get("CUDA_VISIBLE_DEVICES")
    node = host.node_of(surveyed)
    if node.gpus and worker_logs.speaks_of_memory(host.said_by(startup)):
        node = other_jobs.with_newcomers(node, await survey_again(local, watcher))
    machine = devices.machine_of(node, backend, mask)
    if needs.needs_room:
        machine = devices.less_filled_cards(machine)
    judged = host.judge_start(machine.node, surveyed, startup, needs)
    if (
        needs.diagnose
        and not needs.cpu_only
        and (cards := host.cards_to_start_alone(node, startup))
    ):
        alone = await pool.start_each_alone(tuple(cards.values()))
        host.blame_hung_start(judged, node, dict(zip(cards, alone, strict=True)))
    may_run = backend is not None and host.may_run_programs(judged, machine)
    return NodeStart(machine, judged, may_run, surveyed, startup)


async def survey_again(local: LocalWorkers, watcher: Watcher) -> Node:
    """After a want of memory, to see whether another job has come."""
    quiet = replace(watcher, progress=Progress())
    return host.node_of(await _survey(local.environment, True, quiet))


async def survey_node(watcher: Watcher) -> Node:
    return host.node_of(await survey_quietly(watcher))


async def survey_quietly(watcher: Watcher) -> Outcome:
    quiet = replace(watcher, progress=Progress())
    return await _survey(environment.for_workers(os.environ, 1, False), True, quiet)


@contextlib.asynccontextmanager
async def monitoring(request: Monitor, watcher: Watcher) -> AsyncIterator["asyncio.Task[Outcome]"]:
    """The task has its outcome once the block is left."""
    own = replace(watcher, cancellation=Cancellation(), progress=Progress())
    settings = environment.for_workers(os.environ, 1, False)
    following = asyncio.create_task(ask_once("node.survey.monitor", request, settings, own))
    try:
        yield following
    finally:
        own.cancellation.request("the end of the load")
        await following


async def take_inventory(
    invocation: Invocation, watcher: Watcher, user: Mapping[str, str], expected: int | None = None
) -> Report:
    cancellation = watcher.cancellation
    outcome = await _survey(environment.for_workers(user, 1, False), True, watcher)
    node = host.node_of(outcome)
    return inventory.report_of(
        invocation, node, outcome.breakdown, cancellation.reason, cancellation.elapsed, expected
    )


async def _survey(settings: Mapping[str, str], use_cuda: bool, watcher: Watcher) -> Outcome:
    return await ask_once("node.survey.worker", Survey(use_cuda), settings, watcher)
