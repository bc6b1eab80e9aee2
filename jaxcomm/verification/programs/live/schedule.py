"""Chooses the calls of a program that are judged: the first, then ever rarer ones."""

import math
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field

from jaxcomm.verification.events import Observe
from jaxcomm.verification.programs.team import Team

MOST_FOLLOWED = 200  # calls of a program, for a comparison with another run
# While a result has not moved, so many calls in a row are judged, if they take no longer.
_MOST_AWAITED, _MOST_SECONDS_AWAITED = 40, 60.0
# The gap grows with the run, up to these seconds, so a card that goes wrong is still found soon.
_GAP_SHARE, _LONGEST_GAP_SECONDS = 0.02, 600.0
_FOR_JUDGING = 0.5  # of the overhead; the rest is for watching the other calls


@dataclass
class Track:
    """What has been judged of one program, which several signatures or closures may share."""

    number: int  # of the call at which it was examined
    is_proved: bool = False
    is_saved: bool = False  # as a case that fails
    constants: set[int] = field(default_factory=set)  # hashes of those that it was judged with
    watched: int = 0
    due: float = 0  # the next call to judge, counted among those of its function
    seconds: float = 0.0  # that its later calls have cost
    last: tuple[int, float] = (0, 0.0)  # the last judged call, and the script's own time then


class Schedule:
    """Spreads the overhead that the user allows over all programs that run again and again."""

    def __init__(self, settings: Observe, judges_all: bool) -> None:
        self._share, self.judges_all = _FOR_JUDGING * settings.overhead / 100, judges_all
        self._first = MOST_FOLLOWED if settings.follows else settings.kept_steps
        self._spent: dict[int, float] = defaultdict(float)  # seconds, by thread
        self._programs = 0  # that have been judged again after their first calls

    def is_early(self, track: Track) -> bool:
        return self.judges_all or track.watched < self._first

    def is_due(self, track: Track, step: int) -> bool:
        return step >= track.due or self.is_early(track)

    def spend(self, seconds: float) -> None:
        self._spent[threading.get_ident()] += seconds

    def plan(
        self, track: Track, step: int, cost: float, awaits: bool, team: Team, once: float = 0.0
    ) -> None:
        """Sets the next call to judge. Processes keep different time, so they agree on a number.

        `once` is the part of this call's cost that later ones will not have.
        """
        own_time = time.monotonic() - self._spent[threading.get_ident()] - cost
        period = max(own_time - track.last[1], 1e-6) / max(step - track.last[0], 1)
        track.watched, track.last, track.due = track.watched + 1, (step, own_time), math.inf
        track.seconds += cost * (track.watched > 1)
        self._programs += track.watched == self._first + 1
        if awaits and track.watched < _MOST_AWAITED and track.seconds < _MOST_SECONDS_AWAITED:
            gap = 1.0
        elif self._share:
            affordable = (
                (cost - once)
                * (self._programs + (track.watched <= self._first))
                / (self._share * period)
            )
            gap = max(affordable, min(_GAP_SHARE * step, _LONGEST_GAP_SECONDS / period))
        else:
            gap = math.inf
        track.due = step + max(team.gather(gap))
