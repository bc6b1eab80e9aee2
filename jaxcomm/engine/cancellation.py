"""Ends a run early: on a signal, or at its deadline."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator


class Cancellation:
    """A stop request that every wait polls. A signal handler or another thread may set it."""

    def __init__(self, deadline: float | None = None) -> None:
        self._reason: str | None = None
        self._deadline = deadline
        self._start = time.monotonic()
        self.signals: list[int] = []  # those that came, until they are passed on to a command
        self.expired: float | None = None  # the deadline, once it is what has ended the run

    def request(self, reason: str, expired: float | None = None) -> None:
        if self._reason is None:
            self._reason, self.expired = reason, expired

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def remaining(self) -> float:
        """Returns the seconds until the deadline: 0 after it, and infinity without one."""
        return math.inf if self._deadline is None else max(self._deadline - self.elapsed, 0.0)

    @property
    def reason(self) -> str | None:
        if self._deadline is not None and self.elapsed >= self._deadline:
            self.request(f"--deadline {self._deadline:g}", self._deadline)
        return self._reason


@contextlib.contextmanager
def cancel_on_signals(cancellation: Cancellation) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)

    def cancel(number: int, _: object) -> None:
        cancellation.signals.append(number)
        cancellation.request(signal.Signals(number).name)

    previous = {number: signal.signal(number, cancel) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
