"""The events that workers send, and the supervisor's records of them: all that verdicts use."""

import contextlib
from dataclasses import dataclass, field
from traceback import format_exception
from typing import Any, Literal, TypeVar

from jaxcomm.core import codec, platforms
from jaxcomm.core.errors import is_own_failure, optional
from jaxcomm.core.platforms import Platform
from jaxcomm.core.task import Devices, Task
from jaxcomm.core.text import clip, first_line
from jaxcomm.core.wire import Emit, Event

Method = Literal["exact", "calibrated", "bitwise", "replicas"]
PhaseKind = Literal[
    "import",
    "start",
    "host",
    "trace",
    "compile",
    "connect",
    "run",
    "wait",
    "queued",
    "own",
    "clean-up",
    "watched",
]

_MAX_TEXT = 20_000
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


class Phase(Event):
    """The step that a worker is about to take, sent before each operation that can block."""

    name: str
    kind: PhaseKind
    devices: Devices = ()
    starts_nccl: bool = False  # it only creates a communicator


@dataclass(frozen=True)
class Mismatch:
    """The wrong values in one device's shard of one leaf."""

    leaf: str
    device: int
    wrong: int
    total: int
    index: tuple[int, ...]  # of the worst element, in the whole array
    got: str  # text, because JSON has no NaN and a payload is best read in hexadecimal
    want: str
    pattern: str = ""  # what the damage looks like, such as "all zeros"
    other_leaves: int = 0  # further wrong leaves on this device
    shard: str = ""  # the device's part of the leaf, such as "[0:4, :]"


class Comparison(Event):
    """The outcome of comparing values with the expected ones."""

    what: str
    method: Method
    devices: Devices  # all that contributed to the values, in mesh order
    mismatches: tuple[Mismatch, ...] = ()  # at most one for each device
    error: float | None = None  # calibrated only; None also where it is not finite
    bound: float | None = None
    digest: str = ""  # of the values, where they are free to differ between releases
    physical: bool = False  # the wrong values look as no bug in software would make them
    unordered: bool = False  # they are right when the host waits for each transfer
    taken: int = 0  # bytes of a card's memory, when the values were compared


class Measurement(Event):
    """A timed operation. Sizes and bandwidths are defined as in nccl-tests."""

    operation: str
    path: str
    devices: Devices  # of a send: the sender and the receiver
    size: int
    seconds: float  # the median
    best: float
    wrong: int

    @property
    def algbw(self) -> float:
        return self.size / self.seconds / 1e9 if self.seconds > 0 else 0.0

    @property
    def busbw(self) -> float:
        """Returns the GB/s over the busiest link, which is comparable with the hardware's peak."""
        if self.operation in ("send", "broadcast"):
            return self.algbw
        passes = 2 if self.operation == "all-reduce" else 1
        return self.algbw * passes * (len(self.devices) - 1) / max(len(self.devices), 1)


class Sample(Event):
    """A reading during a burn: a speed in percent of the model's usual, or degrees Celsius."""

    quantity: Literal["speed", "temperature"] = "speed"
    device: int = 0
    seconds: float = 0.0  # in a report, since the first sample
    value: float = 0.0


class AllGatherRequest(Event):
    """A text for the other processes of the task. The sender waits until all have offered one."""

    text: str


class Note(Event):
    """A detail that a report shows among a result's facts. No decision depends on it."""

    key: str
    value: Any


class Facts(Event):
    """Details that decisions depend on. A report stores them beside the notes."""

    program: str = ""  # the digest of a generated program's text
    refused: bool = False  # JAX refused it with an error
    lacks_api: bool = False  # the error is about a function that this JAX lacks
    wrong_on_one_device: bool = False
    differs_from_expected: bool = False  # on one device too
    wrong_leaves: tuple[str, ...] = ()
    draws_random_numbers: bool = False
    settings: dict[str, str] = field(default_factory=dict)  # JAX settings that change values
    collectives: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by program
    memory: dict[str, int] = field(default_factory=dict)  # scratch bytes, by program
    speeds: dict[str, dict[str, float]] = field(default_factory=dict)  # by type and device
    from_the_cache: bool = False  # one of its programs was compiled by an earlier run
    calls: int = 0  # of a function, by a user's command
    made_nan: bool = False  # of operations outside jit, whose values are not kept
    mesh: dict[str, int] = field(default_factory=dict)
    operations: dict[str, bool] = field(default_factory=dict)  # as keys, so that they merge
    types: dict[str, bool] = field(default_factory=dict)  # likewise

    def saved(self) -> dict[str, Any]:
        return {_saved_key(name): value for name, value in codec.encode(self).items() if value}

    @classmethod
    def read(cls, saved: dict[str, Any]) -> "Facts":
        """Reads the fields from a result's saved facts. A damaged field counts as absent."""
        known: dict[str, Any] = {}
        for name in (name for name in cls.__dataclass_fields__ if _saved_key(name) in saved):
            with contextlib.suppress(codec.DecodeError):
                known[name] = getattr(codec.decode(cls, {name: saved[_saved_key(name)]}), name)
        return cls(**known)


def _saved_key(name: str) -> str:
    return "FLOP/s" if name == "speeds" else name.replace("_", " ")


class Notice(Event):
    """A line for the user during a long task. It is not kept."""

    text: str


@dataclass(frozen=True)
class Operation:
    """A primitive of JAX, and the user's line that it comes from."""

    name: str = ""
    file: str | None = None
    line: int | None = None

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""

    def unplaced(self) -> "Operation":
        return Operation(self.name)


class NotTested(Event):
    """Something that a pass does not cover."""

    text: str

    @staticmethod
    def if_refused(what: str, emit: Emit) -> contextlib.AbstractContextManager[None]:
        """Wraps an optional step, and reports it as not tested if it raises."""
        return optional(lambda error: emit(NotTested(f"{what} ({first_line(error)})")))


class Skipped(Event):
    """Why a check cannot run with this software."""

    reason: str


class Failed(Event):
    """An error that keeps the worker from finishing its request."""

    message: str
    traceback: str = ""
    cause: str | None = None  # set where the worker itself knows
    exception: str = ""  # the name of its type

    @staticmethod
    def of(error: BaseException, cause: str | None = None) -> "Failed":
        message = clip(f"{type(error).__name__}: {error}", _MAX_TEXT)
        cause = cause or ("internal-error" if is_own_failure(error) else None)
        stack = "".join(format_exception(error))[-_MAX_TEXT:]
        return Failed(message, stack, cause, type(error).__name__)


class Done(Event):
    pass


@dataclass(frozen=True)
class Device:
    model: str
    ordinal: int  # the CUDA ordinal under the user's device mask
    uuid: str | None = None
    pci_address: str | None = None
    capability: tuple[int, int] | None = None
    node: str | None = None  # in a report of several nodes


class Backend(Event):
    """What JAX found when it started."""

    name: str  # JAX's own, such as cpu, gpu or tpu
    devices: tuple[Device, ...]
    versions: dict[str, str] = field(default_factory=dict)
    cpu_setting: str | None = None  # the user's setting that keeps JAX off the GPUs
    gpu_error: str | None = None  # what JAX says when it is asked for GPUs and has none
    nccl: str | None = None  # the library that it has loaded
    foreign: str | None = None  # JAX's name for the backend of an accelerator that is not NVIDIA's

    @property
    def platform(self) -> Platform:
        return platforms.named(self.name, is_nvidias=not self.foreign)


class Started(Event):
    """A new process's id in /proc, which may belong to another PID namespace than its own."""

    proc_id: str


class Exited(Event):
    """The fork server's report that one of its workers has ended."""

    worker: int
    status: int  # negative for a signal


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
    """The events, log and any breakdown of one worker during one request."""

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
