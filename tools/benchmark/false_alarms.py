"""Runs the checks on healthy virtual devices, in a real worker, with many seeds."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterator, Sequence

from jaxcomm.checks.runner import PRELOAD, TaskRunner
from jaxcomm.core import catalog, plan, platforms
from jaxcomm.core.report import Progress, Result
from jaxcomm.core.topology import Topology
from jaxcomm.diagnosis.results import result_of
from jaxcomm.engine import environment
from jaxcomm.engine.cancellation import Cancellation
from jaxcomm.engine.local import LocalWorkers
from jaxcomm.engine.pool import WorkerPool
from jaxcomm.engine.watch import Watcher

_SEEDS = 200
_DEVICES = 8
# They take long, and repeat the judgements of other checks.
_COSTLY = ("*large*", "p2p.*", "pipeline.*")


def measure() -> Iterator[Sequence[str]]:
    results = asyncio.run(_results())
    yield (f"Checks, {_SEEDS} seeds each", "Comparisons", "False alarms", "Nearest to its bound")
    for family in dict.fromkeys(catalog.family_of(result.id) for result in results):
        own = [result for result in results if catalog.family_of(result.id) == family]
        comparisons = sum((Counter(result.comparisons) for result in own), Counter()).total()
        alarms = sum(result.status != "pass" for result in own)
        shares = [result.error / result.bound for result in own if result.error and result.bound]
        nearest = f"{max(shares):.0%}" if shares else "no bound: exact"
        yield (f"`{family}.*`", f"{comparisons:,}", str(alarms), nearest)


async def _results() -> list[Result]:
    topology = Topology(tuple(range(_DEVICES)), platforms.CPU, "full")
    checks = [
        c for c in catalog.select("full", (), _COSTLY) if c.function and c.only_where(topology)
    ]
    settings = environment.for_workers(os.environ, _DEVICES, cpu_only=True)
    watcher = Watcher(20, Cancellation(), Progress())
    pool = WorkerPool(watcher, LocalWorkers(PRELOAD, settings, watcher))
    results = []
    try:
        await pool.discover()
        runner = TaskRunner(pool, topology, topology.devices)
        for seed in range(_SEEDS):
            trials = [
                await runner.start(task, _DEVICES)
                for task in plan.make_plan(checks, topology, seed).tasks
            ]
            results += [result_of(check.id, trials) for check in checks]
    finally:
        pool.close()
    return results
