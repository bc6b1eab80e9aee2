"""What verify asks of its workers and of the user's processes, and what they report."""

import signal
from dataclasses import dataclass
from typing import Literal

from jaxcomm.core import catalog
from jaxcomm.core.events import Comparison, Operation
from jaxcomm.core.task import Devices
from jaxcomm.core.values import KEPT_STEPS, KeptLeaf
from jaxcomm.core.wire import (
    Event,
    Request,
)

OUR_THREADS = "jaxcomm"  # the name of jaxcomm's own threads in a user's process
ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
HIDDEN = "a value of its own"  # a report shows no element of an argument
ON_ONE_DEVICE = "compile it for one device"  # an Attempt, after the sharded program broke down
OUTSIDE_JIT = catalog.OUTSIDE_JIT.removeprefix("verify.")  # stands for a function's name
CUT_SHORT = 143  # the exit status of a script that --steps ends: that of one ended by SIGTERM
CaseStage = Literal[
    "op by op",  # the reference: the function, one operation at a time
    "one device",  # compiled for one device, after that has worked
    "expected",  # the user's `expected` function
    "as called",  # run by the user's own command, before anything else is known about it
    "laying out",
    "sharded",
    "judging",  # jaxcomm's own work on the results
    "variants",  # in float32, or with a smaller mesh, after the function itself has passed
    "float32",
    "target",  # compiled for a GPU that need not be there
    "searching",  # the diagnosis of a failure
]
EditKind = Literal["replicate", "reshard", "barrier", "isolate"]


class CaseProgress(Event):
    """The stage that a case's examination has reached. It decides what a failure is blamed on."""

    name: CaseStage


class Divergence(Event):
    """The first operation of a case whose sharded value differs from the reference's."""

    operation: Operation | None  # None where none was found; `remark` may then say why
    remark: str = ""
    unreduced: bool = False  # a shard_map's replicas of one value differ
    is_in_the_arguments: bool = False  # they differed before the call
    of_pmap: bool = False
    is_in_jax: bool = False  # and not in XLA, so no card can be at fault


class CardTrial(Event):
    """One experiment on some of the cards, run after a failure on GPUs."""

    kind: Literal["alone", "transfers", "as failed", "rotated"]
    comparison: Comparison  # its devices are in mesh order
    owner: str = ""  # of a card that ran alone, in a job of several processes


class Attempt(Event):
    """An experiment in the search for a workaround."""

    name: str
    succeeded: bool


class Workaround(Event):
    """The result of the search: an edit around some operations, an XLA flag, or neither."""

    kind: EditKind | None = None
    operations: tuple[Operation, ...] = ()
    flag: str = ""


class Caveat(Event):
    """A finding other than wrong values. Its cause makes it a failure, a warning or no verdict."""

    cause: str
    text: str
    lines: tuple[str, ...] = ()
    operation: Operation | None = None
    axis: str | None = None
    until_proved: bool = False  # a later call may still give the program a verdict


class DevicesNeeded(Event):
    """The case's mesh needs more devices than the worker has."""

    count: int


class RaisesAlone(Event):
    """The function raises this error on one device."""

    error: str


class Draft(Event):
    """A process has written the call's case file, or says why it could not."""

    path: str = ""
    problem: str = ""
    lacks_room: bool = False  # the write failed; otherwise the program cannot be a case


class ImportedJax(Event):
    """A process of the command has imported JAX, and tells how to start another like it."""

    python: str
    prefix: str
    environment: dict[str, str]


class SelfTest(Request):
    """Asks a new worker to judge programs with known verdicts, via the hooks if `watches`."""

    watches: bool


class LostFeature(Event):
    """The self-test has found that one feature of verify does not work."""

    name: str
    words: str
    why: str


class ProgramCall(Event):
    """The command calls a function. The events up to Done or Failed belong to this call."""

    name: str
    number: int  # within its process; sent twice if a search for a workaround follows
    process: int = 0  # JAX's index
    is_real: bool = True  # otherwise it only brings news of the function


class Ran(Event):
    """The current call has returned. Calls on one device are counted apart from the others."""

    step: int  # which call of a function of this name
    devices: Devices


class Examined(Event):
    """The current call was compared with its reference."""

    unmoved: tuple[str, ...] = ()  # results that were zero or as given, in all such calls so far


class RaisesSharded(Event):
    """The current call has raised this error, and works on one device. The script may catch it."""

    error: str


class Sighted(Event):
    """Sketches of all floating-point arguments and results of the current call, each as a whole."""

    program: int
    arguments: tuple[KeptLeaf, ...]
    results: tuple[KeptLeaf, ...]
    is_coarse: bool


class CallCounts(Event):
    """How often a process has called each function, on several devices and on one."""

    calls: dict[str, int]
    calls_alone: dict[str, int]


@dataclass(frozen=True)
class FedShard:
    """Digests of where in the batch a device's rows are, and of what they hold."""

    device: int
    place: str
    digest: str


class Fed(Event):
    """The arguments that came from outside the watched programs, and are split over devices."""

    names: tuple[str, ...]
    shards: tuple[FedShard, ...]


class NoProgram(Event):
    """The current call has nothing to compare, or raised an error of the command's own."""


class Pulse(Event):
    """A heartbeat that says what a process of the user's command is doing between watched calls."""

    calls: int
    waits_for: str = ""  # a function that has not finished on its devices


class Whereabouts(Event):
    """Where a process of the command is, once it has not called JAX for a moment."""

    process: int
    processes: int
    begun: dict[str, int]  # calls, by function
    waits_for_devices: bool
    stack: tuple[str, ...]  # of its main thread, innermost first


class StepsDone(Event):
    """The command has taken as many steps as it may."""

    name: str
    calls: int
    is_a_step: bool  # otherwise it has shown no sign of training
    is_alone: bool = False  # on one device


class CleanedUp(Event):
    """The script's own code has ended, after StepsDone."""

    status: int
    waits_for_threads: bool


@dataclass(frozen=True)
class Resume:
    """What earlier workers have found out about a case, before they broke down."""

    broken: CaseStage | None  # the stage in which the function itself breaks down
    attempts: tuple[tuple[str, bool], ...]


class Examine(Request):
    """Asks a worker to compare a case's sharded result with its reference."""

    path: str
    source: str | None = None  # of a generated case, for which `path` is only a name
    exactly: bool = False  # allow no rounding, and do not look for the operation at fault
    searches: bool = False  # for the culprit of a failure, and a workaround
    resume: Resume | None = None
    keeps_values: bool = True
    stepwise: bool = False  # with `exactly`: the reference is its operations, run one by one
    target: str = ""  # a GPU to compile it for
    measures: bool = False
    judges: bool = True


@dataclass(frozen=True)
class Observe:
    """Asks the processes of the user's command, through their environment, to report."""

    VARIABLE = "JAXCOMM_OBSERVE"

    socket: str = ""  # in the abstract namespace
    devices: int = 8  # virtual ones, unless the command chooses its own
    searches: bool = True
    allow: tuple[str, ...] = ()  # a pmap that may depend on the mesh may have its replicas drift
    steps: int | None = None
    drafts: str | None = None  # a folder for case files
    overhead: float = 2.0  # percent of a long run
    keeps_values: bool = True
    kept_steps: int = KEPT_STEPS
    target: str = ""  # a GPU to compile each program for
    measures: bool = False  # the cost of programs, and what they use
    judges: bool = True
    follows: bool = False  # the course of every argument, for a comparison with another run
