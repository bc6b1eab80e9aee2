"""The functions that the package exports."""

import asyncio
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from jaxcomm.checks.run import check_this_node
from jaxcomm.core import catalog
from jaxcomm.core.catalog import Check
from jaxcomm.core.errors import UsageError
from jaxcomm.core.faults import parse_fault
from jaxcomm.core.options import Options
from jaxcomm.core.report import Report
from jaxcomm.engine.cancellation import Cancellation
from jaxcomm.engine.watch import Watcher

__all__ = ["Report", "UsageError", "check"]


def check(
    *,
    level: Literal["quick", "full"] = Options.level,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    platform: Literal["auto", "cpu", "gpu"] = Options.platform,
    devices: int = Options.devices,
    expect_gpus: int | None = None,
    timeout: float = Options.timeout,
    deadline: float | None = None,
    seed: int = Options.seed,
    strict: bool = False,
    allow: str | Iterable[str] = (),
    allow_mixed: bool = False,
    inject: str | Iterable[str] = (),
    diagnose: bool = True,
    soak: float | None = None,
    logs: str | os.PathLike[str] | None = None,
    cache: str | os.PathLike[str] | None = None,
    launcher: Literal["local", "ray", "slurm", "mpi"] = "local",
    hosts: str | Iterable[str] = (),
    interface: str | None = None,
    ray_address: str | None = None,
    launcher_args: str | Iterable[str] = (),
) -> Report:
    """Runs `jaxcomm check` with these options, prints nothing, and returns its report.

    All work happens in child processes, so the caller's JAX is neither imported nor configured.
    Raises UsageError for options that the command would refuse.
    """
    given = dict(locals())  # each parameter but one is a field of Options
    given |= {n: _several(given[n]) for n in ("only", "skip", "allow", "hosts", "launcher_args")}
    given["allow"] += ("mixed-gpu-models",) * bool(given.pop("allow_mixed"))
    given["inject"] = tuple(map(parse_fault, _several(inject)))
    given |= {name: os.fspath(given[name]) for name in ("logs", "cache") if given[name] is not None}
    options = Options(**given)
    selected = catalog.select(level, options.only, options.skip, catalog.offered_by(launcher))
    watcher = Watcher(timeout, Cancellation(deadline))
    # In a thread of its own the run has its own event loop, even in a notebook.
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(asyncio.run, run_checks(options, selected, watcher)).result()
        finally:
            watcher.cancellation.request("the caller")


def _several(values: str | Iterable[str]) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(values)


async def run_checks(options: Options, selected: list[Check], watcher: Watcher) -> Report:
    if options.launcher == "local":
        return await check_this_node(options, selected, watcher)
    from jaxcomm.cluster.run import check_cluster

    return await check_cluster(options, selected, watcher)
