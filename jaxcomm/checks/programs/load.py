"""Measures how steadily the devices work, since a card that waits for its host cools down."""

import time

LONGEST_PAUSE = 2.0  # seconds; a batch of work is sized to take an eighth of that


class Load:
    """The host sees only when work ends, so a batch that takes too long counts as a pause too."""

    def __init__(self) -> None:
        self.busy = 0.0  # seconds in checked work
        self.unbroken = 0.0  # seconds of the longest stretch without a pause
        self.pauses = 0
        self._since = self._last = time.monotonic()

    def work_ended(self) -> None:
        now = time.monotonic()
        if now - self._last > LONGEST_PAUSE:
            self._since, self.pauses = now, self.pauses + 1
        self._last, self.unbroken = now, max(self.unbroken, now - self._since)
