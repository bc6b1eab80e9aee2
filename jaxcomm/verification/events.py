"""What verify asks of its workers and of the user's processes, and what they report."""

from dataclasses import dataclass
from typing import Literal

from jaxcomm.core.events import Operation
from jaxcomm.core.task import Devices
from jaxcomm.core.wire import (
    Event,
    Request,
)

CaseStage = Literal[
    "op by op",  # the function on one device, one operation at a time
    "one device",  # compiled for one device, after that has worked
    "expected",  # the user's own answer
    "as called",  # by the user's own command, before anything else is known of it
    "laying out",
    "sharded",
    "judging",  # jaxcomm's own work on the results
    "variants",  # in float32, or with a smaller mesh, after the function itself has passed
    "float32",
    "searching",  # the diagnosis of a failure
]
EditKind = Literal["replicate", "reshard", "barrier", "isolate"]


@dataclass(frozen=True)
class CaseProgress(Event):
    """How far the examination of a case has come. It decides who is at fault for what follows."""

    name: CaseStage


@dataclass(frozen=True)
class Divergence(Event):
    """The first operation of a case whose sharded value differs from that on one device."""

    operation: Operation | None  # None where none was found; `remark` may then say why
    remark: str = ""
    unreduced: bool = False  # a shard_map's copies of one value differ


@dataclass(frozen=True)
class CardTrial(Event):
    """What each GPU made of a failed case by itself, and all of them in another order."""

    right_alone: Devices
    wrong_alone: Devices
    transfers_work: bool | None = None
    same_when_rotated: bool | None = None
    clears_the_cards: bool = False


@dataclass(frozen=True)
class Attempt(Event):
    """An experiment in the search for a workaround."""

    name: str
    succeeded: bool


@dataclass(frozen=True)
class Workaround(Event):
    """The end of that search: an edit around some operations, an XLA flag, or neither."""

    kind: EditKind | None = None
    operations: tuple[Operation, ...] = ()
    flag: str = ""


@dataclass(frozen=True)
class Caveat(Event):
    """A reason why a pass proves less than it seems to. It becomes a warning."""

    cause: str
    text: str
    lines: tuple[str, ...] = ()
    operation: Operation | None = None


@dataclass(frozen=True)
class ProgramCall(Event):
    """The user's command calls a function, and the events up to Done or Failed are about that."""

    name: str
    number: int  # in its process; again, if the search for a workaround follows
    step: int  # which call of a function of this name
    process: int = 0  # JAX's index


@dataclass(frozen=True)
class HeldShard(Event):
    """A part of a result, of which other processes may hold copies."""

    leaf: str
    step: int
    shard: str
    device: int
    digest: str
    exact: bool  # otherwise its copies may round differently
    is_manual: bool


@dataclass(frozen=True)
class NoProgram(Event):
    """That call ran on one device, or raised an error of the command's own."""


@dataclass(frozen=True)
class Pulse(Event):
    """What a process of the user's command is doing between such calls."""

    calls: int
    waits_for: str = ""  # a function that has not finished on its devices


@dataclass(frozen=True)
class StepsDone(Event):
    """The command has taken as many steps as it may."""

    name: str
    calls: int
    is_a_step: bool  # otherwise it has shown no sign of training


@dataclass(frozen=True)
class Resume:
    """What earlier workers have found out about a case, before they broke down."""

    broken: CaseStage | None  # where the function itself does
    attempts: tuple[tuple[str, bool], ...]


@dataclass(frozen=True)
class Examine(Request):
    """Asks for a case to be held against one device."""

    path: str
    source: str | None = None  # of a generated case, for which `path` is only a name
    exactly: bool = False  # allow no rounding, and do not look for the operation at fault
    searches: bool = False  # for the culprit of a failure, and a workaround
    resume: Resume | None = None
    stepwise: bool = False  # with `exactly`: the reference is its operations, run one by one


@dataclass(frozen=True)
class Observe:
    """Asks the processes of the user's command, through their environment, to report."""

    VARIABLE = "JAXCOMM_OBSERVE"

    socket: str = ""  # in the abstract namespace
    devices: int = 8  # virtual ones, unless the command chooses its own
    searches: bool = True
    mesh_dependent: bool = False  # on purpose
    steps: int | None = None
    drafts: str | None = None  # a folder for case files
