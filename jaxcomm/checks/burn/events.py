"""The events that the workers of a burn report."""

from jaxcomm.core.wire import Event

MOST_SAMPLES = 200  # of one quantity on one device, however long the burn


class Tally(Event):
    """Running totals of one kind of work on one device. A later tally replaces an earlier one."""

    check: str
    work: str  # such as a number type
    device: int
    runs: int = 0
    wrong: int = 0
    first: float | None = None  # when the first wrong run came, in seconds of load
    last: float | None = None
    detail: str = ""  # describes the first wrong run
    speed: float = 0.0  # FLOP/s
    physical: bool = False  # a wrong run looked as no bug in software would make it
    joint: bool = False  # any device of the task could have made a run wrong


class Crawling(Event):
    """A device that is so slow that the burn goes on without it."""

    device: int
    seconds: float  # of an empty kernel, at best


class Steadiness(Event):
    """How well the host kept the cards of a burn at work."""

    is_enough: bool  # to heat them, and to last for most of the burn
    went_on: bool  # beyond its time, with products alone
    pauses: int
    paused: float  # seconds in all


class Remeasured(Event):
    """The speed of a device that seemed slow, relative to the fastest, with each running alone."""

    device: int
    other: int
    work: str
    share: float
