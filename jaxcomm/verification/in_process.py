"""jaxcomm.verify. Unlike the commands, it runs in the caller's process, and imports JAX."""

import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxcomm.core import conclusion
from jaxcomm.core.conclusion import Invocation
from jaxcomm.core.events import CaseProgress, Phase
from jaxcomm.core.node import Node
from jaxcomm.core.report import Report
from jaxcomm.core.trial import Breakdown, Outcome
from jaxcomm.device import backend
from jaxcomm.device.supervisor_link import NoSupervisor
from jaxcomm.node.devices import machine_of
from jaxcomm.verification import cases
from jaxcomm.verification.programs.examine import examine
from jaxcomm.verification.programs.traced import VerifyRequest


def verify(
    fn: Callable[..., Any],
    *args: Any,
    mesh: jax.sharding.Mesh | Mapping[str, int] | None = None,
    in_shardings: Any = None,
    out_shardings: Any = None,
    expected: Callable[..., Any] | None = None,
) -> Report:
    """Runs `fn(*args)` sharded and on one device, and returns the report of their comparison.

    The shardings are those of jax.jit, or PartitionSpecs on `mesh`. An argument without one keeps
    the sharding that it has, or else is replicated. The arguments are left as they are. An error
    that `fn` raises on one device is raised here, and so is UsageError for what cannot be judged.
    `expected(*args)` may give the right answer, which is the only way to hold a shard_map to it.
    """
    started, log = time.monotonic(), NoSupervisor()
    invocation = Invocation.now("verify")
    machine = machine_of(Node(), backend.describe(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    breakdown = None
    try:
        examine(VerifyRequest(fn, args, mesh, in_shardings, out_shardings, expected), log.emit)
    except Exception as error:
        so_far = Outcome(tuple(log.events))
        if so_far.events_of(CaseProgress)[-1:] != [CaseProgress("sharded")]:
            raise
        phase = so_far.events_of(Phase)[-1]
        breakdown = Breakdown("raised", f"{type(error).__name__}: {error}", phase)
    seconds = round(time.monotonic() - started, 2)
    id_ = f"verify.{getattr(fn, '__name__', 'fn')}"
    judged = cases.judge_case(id_, Outcome(tuple(log.events), breakdown), seconds, machine)
    gaps = cases.untested(machine)
    return conclusion.conclude(
        invocation, machine, [judged.result], judged.findings, not_tested=gaps, seconds=seconds
    )
