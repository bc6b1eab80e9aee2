"""Measures how steadily the devices work, since a card that waits for its host cools down."""

import time
from collections import deque

LONGEST_PAUSE = 2.0  # seconds; a batch of work is sized to take an eighth of that
_HEATING_SECONDS = 120.0
_SHARE_COMPUTING = 0.25  # of that time; a burn's mix of work has about twice as much
_SHARE_UNPAUSED = 0.5  # of the whole burn


class Load:
    """The host sees only when work ends, so a batch that takes too long counts as a pause too."""

    def __init__(self, seconds: float = 0.0) -> None:
        self.busy = 0.0  # seconds in checked work
        self.pauses, self.paused = 0, 0.0  # their number, and their seconds
        self.heating = min(seconds, _HEATING_SECONDS)
        self._seconds, self._has_heated = seconds, False
        self._start = self._since = self._last = time.monotonic()
        self._quickest: dict[str, float] = {}  # seconds of one run, by program
        self._recent: deque[tuple[float, float]] = deque()  # when a batch ended, and its seconds

    def work_ended(self) -> None:
        now = time.monotonic()
        if (gap := now - self._last) > LONGEST_PAUSE:
            self._since, self.pauses, self.paused = now, self.pauses + 1, self.paused + gap
        self._last = now
        while self._recent and self._recent[0][0] < now - self.heating:
            self._recent.popleft()
        if not self._has_heated and now - self._since >= self.heating:
            computing = sum(seconds for _, seconds in self._recent)
            self._has_heated = computing >= _SHARE_COMPUTING * self.heating

    def computed(self, program: str, runs: int, seconds: float) -> None:
        """Counts a batch of arithmetic at its program's best pace, as the host may wake late."""
        self.busy += seconds
        each = self._quickest[program] = min(seconds / runs, self._quickest.get(program, seconds))
        self._recent.append((time.monotonic(), runs * each))
        self.work_ended()

    @property
    def is_enough(self) -> bool:
        unpaused = self._last - self._start - self.paused
        return self._has_heated and unpaused >= _SHARE_UNPAUSED * self._seconds
