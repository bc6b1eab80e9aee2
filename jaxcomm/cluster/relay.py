"""The protocol between the supervisor and the agent on each node of a cluster."""

from typing import Literal

from jaxcomm.core.options import Options
from jaxcomm.core.report import Report
from jaxcomm.core.wire import Message, Stream
from jaxcomm.engine.process import Activity

MAX_LINE_BYTES = 32 << 20


class FromAgent(Message):
    """An agent sends this to the supervisor."""


class ToAgent(Message):
    """The supervisor sends this to an agent."""


class Hello(FromAgent):
    """An agent's first message."""

    token: str
    name: str  # empty if the supervisor is to choose a rank for it
    address: str  # at which the other nodes can reach it
    host: str = ""
    asked: dict[str, str] | None = None  # its own command, where the user has started it
    only_listens: bool = False


class Beat(FromAgent, ToAgent):
    """A heartbeat. It shows that the sender is alive, not that its workers make progress."""


class Checked(FromAgent):
    """An agent has finished its node's own checks."""

    report: Report


class WorkerOutput(FromAgent):
    worker: int
    stream: Stream
    data: str  # bytes, as Latin-1


class State(FromAgent):
    """What an agent sees of one of its workers."""

    worker: int
    status: int | None
    hung_up: bool
    stopped: bool
    activity: Activity = "idle"


class CheckNode(ToAgent):
    """Asks for the node's own checks."""

    options: Options
    checks: tuple[str, ...]


class TakeInventory(ToAgent):
    """Asks for the inventory of all the node's GPUs, whatever the launcher hides."""

    timeout: float


class Interrupt(ToAgent):
    reason: str
    expired: float | None = None  # the deadline, if that is the reason


class Concluded(ToAgent):
    """The report of the whole run, for the nodes that are to exit with its verdict."""

    report: Report


class Command(ToAgent):
    """What the supervisor wants an agent to do with one of its workers."""

    worker: int
    action: Literal["fork", "send", "stack", "kill"]
    line: str = ""
