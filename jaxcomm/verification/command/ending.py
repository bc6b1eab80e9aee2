"""Passes signals on to the user's command, and lets it clean up, as it could under a shell."""

import asyncio
import contextlib
import math
import signal
import time
from collections.abc import Iterator
from typing import NamedTuple

from jaxcomm.core.text import some
from jaxcomm.engine.watch import Watcher
from jaxcomm.verification.command import tree
from jaxcomm.verification.command.parent import PASSED_ON
from jaxcomm.verification.command.process import RunningCommand
from jaxcomm.verification.events import ENDING_SIGNALS

_TICK = 0.05
# Programs such as timeout and uv repeat a signal at once, and the parent needs a moment to tell.
_ONE_SIGNAL_SECONDS = 0.15
_NOTICE_SECONDS = 1.0


class _Patience(NamedTuple):
    """How long processes may take, in multiples of the time-out."""

    idle: float
    most: float


_AFTER_A_SIGNAL, _AFTER_A_TIME_OUT = _Patience(3, 180), _Patience(1, 1)
_FOR_LEFTOVERS = _Patience(0.25, 30)


class Ending:
    """Decides when and how the processes of a command end."""

    def __init__(self, command: RunningCommand, watcher: Watcher) -> None:
        self._command, self._watcher = command, watcher
        self._cancellation = watcher.cancellation
        self._is_forced = False
        self._owed: int | None = None  # a signal that only the first process has had
        self.killed = ""  # why the command's own clean-up was cut short
        self.leftovers = ""  # the processes that outlived the command, and were ended

    @contextlib.contextmanager
    def passing_signals_on(self) -> Iterator[None]:
        signals = self._cancellation.signals
        previous = {
            number: signal.signal(number, lambda caught, _: signals.append(caught))
            for number in PASSED_ON
            if signal.getsignal(number) == signal.SIG_DFL
        }
        task = asyncio.create_task(self._pass_on())
        try:
            yield
        finally:
            task.cancel()
            for number, handler in previous.items():
                signal.signal(number, handler)

    async def _pass_on(self) -> None:
        command, signals, was_interrupted = self._command, self._cancellation.signals, False
        while True:
            await asyncio.sleep(_TICK)
            if not (signals and command.parent):
                continue
            await asyncio.sleep(_ONE_SIGNAL_SECONDS)
            numbers, signals[:] = dict.fromkeys(signals), ()
            had, command.signals_seen = command.signals_seen, set()
            for number in numbers:
                if number == signal.SIGINT and was_interrupted:
                    self._is_forced = True
                elif number not in had:
                    self._send(number)
                was_interrupted |= number == signal.SIGINT

    def _send(self, number: int) -> None:
        """Signals the first process. A shell script passes on no Ctrl-C, so its group gets that."""
        members = self._command.members()
        if first := [each for each in members if each.pid == self._command.pid]:
            is_for_all = number == signal.SIGINT
            members = [each for each in members if each.is_in_our_group] if is_for_all else first
            self._owed = number if number in ENDING_SIGNALS and not is_for_all else self._owed
        tree.send(number, members)

    async def wait(self) -> None:
        """Waits for the processes to end, once the command is no longer followed."""
        command, cancellation = self._command, self._cancellation
        is_signalled = bool(cancellation.reason) and not cancellation.expired
        if command.status is None and not is_signalled:
            self._send(signal.SIGTERM)
        patience = _AFTER_A_SIGNAL if is_signalled else _AFTER_A_TIME_OUT
        if command.status is None:
            self.killed = await self._while_at_work(patience, "the command cleans up", first=True)
        if self.killed:
            return
        if self._owed:  # a wrapper may have ended without passing it on
            tree.send(self._owed, command.members())
        if is_signalled or self._owed:
            self.killed = await self._while_at_work(patience, "the command cleans up")
        elif why := await self._while_at_work(_FOR_LEFTOVERS, "the command has left processes"):
            members = command.members()
            self.leftovers = f"{some(dict.fromkeys(each.name for each in members))} ({why})"
            tree.send(signal.SIGTERM, members)
            await self._while_at_work(_Patience(0.1, 1), "they clean up")

    async def _while_at_work(self, patience: _Patience, what: str, first: bool = False) -> str:
        """Waits for the first process, or for all. Returns why it gave up, if it did."""
        command, timeout = self._command, self._watcher.timeout
        waited = idle = 0.0
        most, notice_at = patience.most * timeout, _NOTICE_SECONDS
        while command.status is None if first else command.program.status is None:
            before = time.monotonic()
            await asyncio.sleep(_TICK)
            command.drain()
            step = min(time.monotonic() - before, 1.0)  # longer only if all were suspended
            waited, idle = waited + step, 0.0 if command.activity() != "idle" else idle + step
            most = most if self._cancellation.remaining else min(most, waited + timeout)
            if self._is_forced:
                return "a second Ctrl-C came"
            if idle > patience.idle * timeout:
                return f"it showed no sign of work for {patience.idle * timeout:g} s"
            if waited > most:
                return f"it went on for {most:.0f} s"
            if waited > notice_at:
                self._watcher.progress.notice(f"{what}; a second Ctrl-C ends the wait")
                notice_at = math.inf
        return ""
