"""jaxcomm.verify and pytest --jaxcomm-verify, which run in the caller's process and import JAX."""

import contextlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxcomm.core import conclusion
from jaxcomm.core.conclusion import Invocation
from jaxcomm.core.events import Done, Failed, Phase
from jaxcomm.core.node import Node
from jaxcomm.core.report import Report
from jaxcomm.core.trial import Breakdown, Outcome
from jaxcomm.core.wire import Event, FromWorker
from jaxcomm.device import backend
from jaxcomm.engine.worker.channel import NoSupervisor
from jaxcomm.node.devices import machine_of
from jaxcomm.verification import cases, findings
from jaxcomm.verification.cases import Judged
from jaxcomm.verification.command.results import WatchedCall, judge_calls
from jaxcomm.verification.events import NoProgram, Observe, ProgramCall
from jaxcomm.verification.programs.examine import Examination, subject_of
from jaxcomm.verification.programs.keeping import Keeper
from jaxcomm.verification.programs.live import hooks
from jaxcomm.verification.programs.live.observer import Observer
from jaxcomm.verification.programs.tracing.trace import VerifyRequest


def verify(
    fn: Callable[..., Any],
    *args: Any,
    mesh: jax.sharding.Mesh | Mapping[str, int] | None = None,
    in_shardings: Any = None,
    out_shardings: Any = None,
    expected: Callable[..., Any] | None = None,
    mesh_dependent: bool = False,
    diagnose: bool = True,
    **kwargs: Any,
) -> Report:
    """Runs `fn(*args, **kwargs)` sharded and on one device, and reports their comparison.

    The shardings are those of jax.jit, or PartitionSpecs on `mesh`. An argument without one keeps
    the sharding that it has, or else is replicated. The arguments are left as they are. An error
    that `fn` raises on one device is raised here, and so is UsageError for what cannot be judged.
    `expected` may give the right answer. `mesh_dependent` says that the result is meant to depend
    on the mesh. Without `diagnose`, no workaround for a failure is sought.
    """
    request = VerifyRequest(
        fn, args, mesh, in_shardings, out_shardings, expected, kwargs, mesh_dependent
    )
    started, log = time.monotonic(), NoSupervisor()
    invocation = Invocation.now("verify")
    machine = machine_of(Node(), backend.describe(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    subject, keeper = subject_of(request, log.emit), Keeper(log.emit)
    examination = Examination(subject, log.emit, diagnose, supervised=False, keeper=keeper)
    try:
        examination.run()
        outcomes = [Outcome(tuple(log.events))]
    except Exception as error:
        so_far = Outcome(tuple(log.events))
        if findings.stage_of(so_far) not in ("one device", "sharded", "variants", "searching"):
            raise
        phase = so_far.events_of(Phase)[-1]
        breakdown = Breakdown("raised", f"{type(error).__name__}: {error}", phase)
        outcomes = [Outcome(so_far.events, breakdown)]
    if diagnose and (resume := cases.resumption(outcomes)):
        log.events.clear()
        with contextlib.suppress(Exception):  # the failure stands without a workaround
            examination.run(resume)
        outcomes.append(Outcome(tuple(log.events)))
    seconds = round(time.monotonic() - started, 2)
    judged = cases.judge_case(f"verify.{getattr(fn, '__name__', 'fn')}", outcomes, seconds, machine)
    gaps = [*cases.untested(machine), *judged.not_tested]
    return conclusion.conclude(
        invocation, machine, [judged.result], judged.findings, not_tested=gaps, seconds=seconds
    )


class Recorder:
    """Watches every call from now on."""

    def __init__(self, settings: Observe) -> None:
        self._calls: dict[int, WatchedCall] = {}
        self._events: dict[int, list[Event]] = defaultdict(list)  # of each thread's open call
        self._observer = Observer(settings, self._take, supervised=False)
        hooks.install(self._observer)

    def judge(self) -> list[Judged]:
        """The programs that have run since it was last asked, whenever they were examined."""
        numbers, self._observer.called = self._observer.called, set()
        if not (calls := [self._calls[n] for n in sorted(numbers) if n in self._calls]):
            return []
        machine = machine_of(Node(), backend.describe(), os.environ.get("CUDA_VISIBLE_DEVICES"))
        return judge_calls(calls, machine)

    def _take(self, event: FromWorker) -> None:
        if not isinstance(event, (Done, Failed)):
            assert isinstance(event, Event)
            self._events[threading.get_ident()].append(event)
            return
        began, *events = self._events.pop(threading.get_ident())
        assert isinstance(began, ProgramCall)
        outcome = Outcome(tuple(events))
        if isinstance(event, Failed):
            broke = Breakdown("raised", event.message, outcome.events_of(Phase)[-1])
            outcome = Outcome(outcome.events, broke)
        if earlier := self._calls.get(began.number):
            earlier.outcomes.append(outcome)
        elif not outcome.events_of(NoProgram):
            self._calls[began.number] = WatchedCall(began, "", [outcome])
