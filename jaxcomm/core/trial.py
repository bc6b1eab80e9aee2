"""The record of one attempt at a task. The judge sees nothing else."""

from dataclasses import dataclass
from typing import Literal, TypeVar

from jaxcomm.core.events import Failed, Phase
from jaxcomm.core.task import Task
from jaxcomm.core.wire import Event

E = TypeVar("E")

Ending = Literal[
    "raised",  # the worker reported an exception
    "hang",  # no progress within the time-out
    "stopped",  # likewise, and the process was found stopped by a signal
    "crash",  # the process ended, or broke the protocol
    "killed",  # it was ended from outside
    "flood",  # it wrote more output than the limit
    "abandoned",  # another process of the task broke down
    "interrupted",  # the run ended first
]


@dataclass(frozen=True)
class Breakdown:
    """How and where a worker failed to finish."""

    ending: Ending
    detail: str
    phase: Phase
    stack: str = ""
    log: str = ""
    cause: str | None = None
    ranks: tuple[str, ...] = ()  # in a task of several processes: what each of them did
    exception: str = ""  # the name of the type that was raised
    status: int | None = None  # of a process that has ended; negative for a signal

    @staticmethod
    def of(failed: Failed, phase: Phase, log: str = "") -> "Breakdown":
        told = (failed.message, phase, failed.traceback, log, failed.cause)
        return Breakdown("raised", *told, exception=failed.exception)


@dataclass(frozen=True)
class Outcome:
    """What one worker made of one request."""

    events: tuple[Event, ...] = ()
    breakdown: Breakdown | None = None
    log: str = ""
    phases: tuple[tuple[float, str], ...] = ()  # the last few, with the run's seconds at each

    def events_of(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]


@dataclass(frozen=True)
class Trial:
    """One attempt at a task."""

    task: Task
    outcomes: tuple[Outcome, ...]  # one for each process
    seconds: float = 0.0

    def events_of(self, kind: type[E]) -> list[E]:
        return [event for outcome in self.outcomes for event in outcome.events_of(kind)]

    @property
    def breakdowns(self) -> list[Breakdown]:
        return [outcome.breakdown for outcome in self.outcomes if outcome.breakdown]
