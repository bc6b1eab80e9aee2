"""Turns Ctrl-C and its relatives into an orderly end of the run."""

import contextlib
import signal
from collections.abc import Iterator

from jaxcomm.engine.cancellation import Halt


@contextlib.contextmanager
def halt_on_signals(halt: Halt) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    previous = {
        number: signal.signal(number, lambda caught, _: halt.request(signal.Signals(caught).name))
        for number in numbers
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
