"""Experiments that may take their worker with them. The next worker goes on from there."""

import time
from collections.abc import Callable

from jaxcomm.device.supervisor_link import Emit
from jaxcomm.verification.events import Attempt

_MOST_ATTEMPTS = 100
_MOST_SECONDS = 600


class Attempts:
    def __init__(self, known: dict[str, bool], emit: Emit) -> None:
        self._known, self._emit = known, emit
        self._give_up = time.monotonic() + _MOST_SECONDS

    @property
    def are_used_up(self) -> bool:
        return len(self._known) >= _MOST_ATTEMPTS or time.monotonic() > self._give_up

    def succeeds(self, name: str, experiment: Callable[[], bool]) -> bool:
        """Each runs once. It counts as failed until it is known not to have."""
        if name not in self._known:
            self._emit(Attempt(name, False))
            try:
                self._known[name] = experiment()
            except Exception:
                self._known[name] = False
            self._emit(Attempt(name, self._known[name]))
        return self._known[name]
