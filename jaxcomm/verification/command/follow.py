"""Follows the user's command to its end, and records each call that it was watched in."""

import asyncio
import contextlib
import math
import os
import time
from dataclasses import dataclass, field, replace

from jaxcomm.core.events import Backend, Fact, Phase
from jaxcomm.core.progress import Progress
from jaxcomm.core.trial import Breakdown, Outcome
from jaxcomm.core.wire import FromWorker
from jaxcomm.engine.watch import Watcher
from jaxcomm.verification.command.process import Command, Connection, RunningCommand
from jaxcomm.verification.command.results import WatchedCall
from jaxcomm.verification.events import (
    CaseProgress,
    NoProgram,
    Observe,
    ProgramCall,
    Pulse,
    StepsDone,
)

_TICK, _LONGEST_TICK = 0.05, 1.0
# In time-outs: for a program that has passed before, and for the command's own code.
_FOR_A_PROGRAM, _FOR_ITS_OWN_CODE = 9, 30
_GRACE_SECONDS = 10.0  # for a command to end by itself, once it has been told to


@dataclass
class Record:
    """What became of a command."""

    calls: list[WatchedCall] = field(default_factory=list)
    backend: Backend | None = None
    status: int | None = None  # if it ended by itself
    errors: str = ""
    stopped: StepsDone | None = None
    prefixes: set[str] = field(default_factory=set)  # of the Pythons that ran JAX
    silent_for: float = 0.0  # if it was ended for that


class _Follower:
    def __init__(self, command: Command, settings: Observe, watcher: Watcher) -> None:
        self._watcher = replace(watcher, progress=Progress(), knows_the_work=False)
        self._record, self._tasks = Record(), set[asyncio.Task[None]]()
        self._pulses: dict[str | None, Pulse] = {}
        self._clock = self._alive_at = 0.0  # it stands still while the supervisor is suspended
        self._in_calls, self._end_at = 0, math.inf
        self._command = RunningCommand(command, settings, self._add)

    async def run(self) -> Record:
        with contextlib.closing(self._command) as command:
            while command.status is None and self._clock < self._end_at:
                before = time.monotonic()
                await asyncio.sleep(_TICK)
                self._clock += min(time.monotonic() - before, _LONGEST_TICK)
                self._end_if_overdue()
            self._record.status = command.status
            command.end()
            command.accept()
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=_GRACE_SECONDS)
        self._record.errors = command.errors.text()
        return self._record

    def _end_if_overdue(self) -> None:
        timeout = self._watcher.timeout
        if self._in_calls:  # which has deadlines of its own
            self._alive_at = self._clock
        elif self._watcher.cancellation.reason:
            self._end_at = 0
        elif (silent := self._clock - self._alive_at) > _FOR_A_PROGRAM * timeout:
            if name := next((p.waits_for for p in self._pulses.values() if p.waits_for), ""):
                self._note_hang(name)
            elif silent > _FOR_ITS_OWN_CODE * timeout:
                self._record.silent_for, self._end_at = _FOR_ITS_OWN_CODE * timeout, 0

    def _note_hang(self, name: str) -> None:
        detail = f"made no progress for {_FOR_A_PROGRAM * self._watcher.timeout:g} s"
        phase, log = Phase(f"run {name}", "connect"), self._command.errors.text()
        outcome = Outcome((CaseProgress("as called"),), Breakdown("hang", detail, phase, log=log))
        self._record.calls.append(WatchedCall(ProgramCall(name, 0, 0), "", [outcome]))
        self._end_at = 0

    def _add(self, connection: Connection) -> None:
        self._tasks.add(task := asyncio.ensure_future(self._listen(connection)))
        task.add_done_callback(self._tasks.discard)

    async def _listen(self, connection: Connection) -> None:
        news, beats = asyncio.Event(), False
        while connection.inbox or not (connection.hung_up or connection.protocol_error):
            if not connection.inbox:
                connection.on_news = news.set
                news.clear()
                await news.wait()
            elif isinstance(event := connection.inbox.popleft(), ProgramCall):
                await self._follow_call(event, connection)
            else:
                beats |= isinstance(event, Pulse)
                self._take(event, connection)
        if beats:
            del self._pulses[connection.proc_id]
        self._command.forget(connection)

    def _take(self, event: FromWorker, connection: Connection) -> None:
        if isinstance(event, Backend):
            known = self._record.backend
            self._record.backend = max(known or event, event, key=lambda b: len(b.devices))
        elif isinstance(event, Fact) and event.key == "prefix":
            self._record.prefixes.add(os.path.realpath(event.value))
        elif isinstance(event, StepsDone):
            self._record.stopped = event
            self._end_at = min(self._end_at, self._clock + _GRACE_SECONDS)
        elif isinstance(event, Pulse) and self._pulses.get(connection.proc_id) != event:
            self._pulses[connection.proc_id], self._alive_at = event, self._clock

    async def _follow_call(self, call: ProgramCall, connection: Connection) -> None:
        started, calls, pid = time.monotonic(), self._record.calls, connection.proc_id or ""
        connection.take_log()
        self._in_calls += 1
        outcome = await self._watcher.follow_one(connection, Phase(f"call {call.name}", "host"))
        self._in_calls, self._alive_at = self._in_calls - 1, self._clock
        broke = outcome.breakdown
        if broke and broke.ending in ("hang", "stopped", "flood"):
            self._end_at = 0
        if earlier := next((c for c in calls[-32:] if (c.call, c.pid) == (call, pid)), None):
            earlier.outcomes.append(outcome)
        elif not outcome.events_of(NoProgram) and (broke or outcome.events[2:]):
            calls.append(WatchedCall(call, pid, [outcome], time.monotonic() - started))


async def follow(command: Command, settings: Observe, watcher: Watcher) -> Record:
    return await _Follower(command, settings, watcher).run()
