"""What the workers of a burn report."""

from dataclasses import dataclass

from jaxcomm.core.wire import Event

MOST_SAMPLES = 200  # of one quantity on one device, however long the burn


@dataclass(frozen=True)
class Tally(Event):
    """One kind of work on one device, so far. A later one replaces it."""

    check: str
    work: str  # such as a number type
    device: int
    runs: int = 0
    wrong: int = 0
    first: float | None = None  # of the wrong runs, in seconds of load
    last: float | None = None
    detail: str = ""  # of the first
    speed: float = 0.0  # FLOP/s


@dataclass(frozen=True)
class Remeasured(Event):
    """A device that seemed slow, against the fastest, with each running alone."""

    device: int
    other: int
    work: str
    share: float
