"""Follows workers through one request, and records how each finished or failed to."""

import asyncio
import math
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from jaxcomm.core.events import (
    AllGatherRequest,
    Breakdown,
    Done,
    Ending,
    Failed,
    Notice,
    Outcome,
    Phase,
    PhaseKind,
)
from jaxcomm.core.report import Progress
from jaxcomm.core.task import Task
from jaxcomm.core.wire import Event, FaultActed, FromWorker
from jaxcomm.engine.cancellation import Cancellation
from jaxcomm.engine.process import SAMPLE_SECONDS, Worker
from jaxcomm.engine.requests import AllGatherReply
from jaxcomm.engine.worker_logs import dooms_the_launch, is_starting_nccl

FLOOD_BYTES = 64 << 20
# How long a phase may last, in multiples of the time-out: with no sign of work, and at most.
_PATIENCE: dict[PhaseKind, tuple[float, float]] = {
    "import": (6, 30),
    "start": (6, 6),
    "host": (6, 30),
    "trace": (6, 30),
    "compile": (6, 30),
    "connect": (3, 9),
    "run": (1, 1),
    "wait": (1, 1),
    # Phases of a user's command: a program that has passed before, the command's own code, the
    # same after --steps has stopped it, and a call that has deadlines of its own.
    "queued": (9, 9),
    "own": (30, 180),
    "clean-up": (3, 180),
    "watched": (math.inf, math.inf),
}
_TICK = 0.05
# A longer gap between ticks means that the supervisor itself was suspended, as by Ctrl-Z.
_LONGEST_TICK = 1.0
_DOOMED_SECONDS = 2.0
_GRACE_SECONDS = 0.3
_PHASES_KEPT = 40
_STACK_SECONDS = 0.5
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class _WatchedWorker:
    """One worker's progress through the request."""

    def __init__(self, process: Worker, phase: Phase, watcher: "Watcher") -> None:
        self.process, self.phase, self._cancellation = process, phase, watcher.cancellation
        self._watcher = watcher
        self._phases: deque[tuple[float, str]] = deque(maxlen=_PHASES_KEPT)
        self.events: list[Event] = []
        self.done = False
        self.offer: str | None = None
        self.failure: Failed | None = None
        self.ending: Ending | None = None
        self.detail = ""

    @property
    def busy(self) -> bool:
        return not self.done and self.ending is None

    def is_at_work(self) -> bool:
        """Looks for signs of work. CPU use is none while waiting for a GPU: CUDA and NCCL spin."""
        if self.phase.kind == "connect":
            return self.phase.starts_nccl or is_starting_nccl(
                "\n".join(self.process.log.milestones)
            )
        usual, most = _PATIENCE[self.phase.kind]
        return most > usual and self.process.activity() != "idle"

    def is_stuck(self) -> bool:
        """Tells whether it neither works nor loads data, as is required to call a hang early."""
        return not self.is_at_work() and self.process.activity() != "loading"

    def take_news(self) -> bool:
        """Returns whether the worker made progress. Output alone is not progress."""
        process = self.process
        if process.gone:
            process.drain()
        progressed = bool(process.inbox)
        while process.inbox and self.busy:
            self._take(process.inbox.popleft())
        if self.busy and process.protocol_error:
            self.end("crash", f"broke the protocol ({process.protocol_error})")
        elif self.busy and process.bytes_written > FLOOD_BYTES:
            self.end("flood", f"wrote more than {FLOOD_BYTES >> 20} MiB of output")
        elif self.busy and process.gone:
            self.end("crash", "")
        return progressed

    def end(self, ending: Ending, detail: str) -> None:
        self.ending, self.detail = ending, detail

    def time_out(self, seconds: float) -> None:
        if self.process.is_stopped():
            self.end("stopped", f"was stopped by a signal, and made no progress for {seconds:g} s")
        else:
            self.end("hang", f"made no progress for {seconds:g} s")

    async def outcome(self) -> Outcome:
        self._phases.append((round(self._cancellation.elapsed, 3), self.ending or "done"))
        if self.ending is None:
            return Outcome(tuple(self.events), None, self.process.take_log(), tuple(self._phases))
        stack = "" if self.failure else await self._last_words()
        log, status = self.process.take_log(), self.process.status
        breakdown = Breakdown(self.ending, self.detail, self.phase, stack, log, status=status)
        breakdown = Breakdown.of(self.failure, self.phase, log) if self.failure else breakdown
        return Outcome(tuple(self.events), breakdown, log, tuple(self._phases))

    def _take(self, event: FromWorker) -> None:
        if isinstance(event, Phase):
            self.phase = event
            self._phases.append((round(self._cancellation.elapsed, 3), event.name))
        elif isinstance(event, AllGatherRequest):
            self.offer = event.text
        elif isinstance(event, FaultActed):
            self._watcher.faults_acted.add(event.fault)
        elif isinstance(event, Notice):
            self._watcher.progress.notice(event.text)
        elif isinstance(event, Done):
            self.done = True
        elif isinstance(event, Failed):
            self.failure = event
            self.end("raised", event.message)
        elif isinstance(event, Event):
            self.events.append(event)
            self._watcher.hear(event)

    async def _last_words(self) -> str:
        """Returns the worker's stack dump. If the worker has ended, it also records how."""
        process, ended = self.process, self.process.gone
        if not ended:
            process.ask_for_stack()
        give_up, size = time.monotonic() + _STACK_SECONDS, -1
        while time.monotonic() < give_up:
            process.drain()
            if process.status is not None or (not ended and 0 < process.stack.size == size):
                break
            size = process.stack.size
            await asyncio.sleep(0.02)
        if not self.detail:
            self.end(*describe_exit(process.status))
        return process.stack.text()


def _answer_offers(followers: list[_WatchedWorker]) -> None:
    waiting = [follower for follower in followers if follower.offer is not None]
    if waiting and all(follower.done or follower in waiting for follower in followers):
        answer = AllGatherReply(
            tuple("finished" if f.offer is None else f.offer for f in followers)
        )
        for follower in waiting:
            follower.offer = None
            follower.process.send(answer)


def describe_exit(status: int | None) -> tuple[Ending, str]:
    if status is None:
        return "killed", "vanished"
    if status >= 0:
        return "crash", f"exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    if -status in _OUTSIDE_SIGNALS:
        return "killed", f"was killed by {name}"
    return "crash", f"died of {name}"


@dataclass(frozen=True)
class Watcher:
    """Enforces the time-outs, and relays what the workers of one task say to each other."""

    timeout: float
    cancellation: Cancellation
    progress: Progress = field(default_factory=Progress)
    faults_acted: set[str] = field(default_factory=set)  # kept out of the outcomes
    unsaved: list[str] = field(default_factory=list)  # why logs or cases could not be written
    knows_the_work: bool = True  # false for a user's program, whose normal duration is unknown
    hear: Callable[[Event], None] = lambda event: None  # gets each event as it comes

    @property
    def quiet(self) -> "Watcher":
        return replace(self, progress=Progress())

    async def follow_one(self, process: Worker, phase: Phase, task: Task | None = None) -> Outcome:
        return (await self.follow([process], phase, task))[0]

    async def follow(
        self, processes: Sequence[Worker], first_phase: Phase, task: Task | None = None
    ) -> tuple[Outcome, ...]:
        """Waits until each worker is done or has broken down. The caller kills the broken ones."""
        followers = [_WatchedWorker(process, first_phase, self) for process in processes]
        news, loop = asyncio.Event(), asyncio.get_running_loop()
        for process in processes:
            process.on_news = news.set
        idle, worked_at, stuck_at, last_tick = 0.0, 0.0, 0.0, time.monotonic()
        while True:
            news.clear()
            now = time.monotonic()
            idle, last_tick = idle + min(now - last_tick, _LONGEST_TICK), now
            if moved := [each for each in followers if each.busy and each.take_news()]:
                idle = worked_at = stuck_at = 0.0
                self.progress.working(task, moved[-1].phase)
            elif idle > SAMPLE_SECONDS and any(f.busy and not f.is_stuck() for f in followers):
                stuck_at = idle
                if idle > self.timeout and any(f.busy and f.is_at_work() for f in followers):
                    worked_at = idle
            _answer_offers(followers)
            self._end_overdue(followers, idle, worked_at, idle - stuck_at)
            if not any(follower.busy for follower in followers):
                return tuple(await asyncio.gather(*(each.outcome() for each in followers)))
            tick = loop.call_later(_TICK, news.set)
            await news.wait()
            tick.cancel()

    def _end_overdue(
        self, followers: list[_WatchedWorker], idle: float, worked_at: float, stuck: float
    ) -> None:
        """Ends the workers that have timed out, were cancelled, or have lost a peer.

        `idle` is the seconds since any progress, and `worked_at` its value at the last sign of
        work. All workers have been stuck for the last `stuck` seconds.
        """
        busy = [follower for follower in followers if follower.busy]
        cancelled = self.cancellation.reason
        usual, most = max((_PATIENCE[each.phase.kind] for each in busy), default=(1, 1))
        allowed = min(round(worked_at) + usual * self.timeout, most * self.timeout)
        if idle > _DOOMED_SECONDS and any(dooms_the_launch(f.process.log.text()) for f in busy):
            allowed = _DOOMED_SECONDS
        # The others get a moment to show their own errors, which may be the more telling.
        abandoned = idle > _GRACE_SECONDS and any(follower.ending for follower in followers)
        for follower in busy:
            if abandoned and not follower.process.is_stopped():
                follower.end("abandoned", "was ended, as another rank broke down")
            elif abandoned or idle > allowed:
                follower.time_out(allowed)
            elif cancelled and self._took_most_of_the_deadline(stuck):
                follower.time_out(round(idle))
            elif cancelled:
                follower.end("interrupted", f"was interrupted by {cancelled}")

    def _took_most_of_the_deadline(self, stuck: float) -> bool:
        """Requires a full time-out too, or a short deadline would fail a healthy machine."""
        deadline = self.cancellation.expired
        return self.knows_the_work and bool(deadline and stuck > max(deadline / 2, self.timeout))
