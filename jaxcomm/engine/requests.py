"""What the supervisor asks of the workers of any command."""

from dataclasses import dataclass

from jaxcomm.core.faults import Fault
from jaxcomm.core.task import EnvOverrides, Groups, Task
from jaxcomm.core.wire import Request


class Preload(Request):
    """Tells a fork server what to import, and which module of jaxcomm its workers run."""

    libraries: tuple[str, ...]
    module: str


@dataclass(frozen=True)
class Network:
    """The network settings of a worker whose peers are on other nodes."""

    address: str  # of its own node
    interface: str | None
    ordinals: tuple[int, ...]  # of its own devices
    joins: bool  # by jax.distributed; NCCL connects workers without it
    uuids: tuple[str, ...] = ()  # as the ordinals, where all are known


@dataclass(frozen=True)
class Folders:
    """Where a worker keeps compiled programs. An empty path means nowhere."""

    cache: str = ""  # from run to run
    shared: str = ""  # among the cards, for this run


class StartBackend(Request):
    """Asks a new worker to start JAX."""

    faults: tuple[Fault, ...] = ()
    # The ordinal of the device at each position. Empty until the first worker has found them.
    ordinals: tuple[int, ...] = ()
    # The GPUs of each worker that starts along with it. None given means all, or virtual devices.
    ranks: Groups = ((),)
    rank: int = 0
    changes: EnvOverrides = ()
    network: Network | None = None
    # As the ordinals, where all are known. Ordinals shift if a card goes.
    uuids: tuple[str, ...] = ()


class Assignment(Request):
    """Asks a worker to run its part of a task."""

    task: Task
    rank: int  # which of the task's processes it is
    folders: Folders = Folders()


class AllGatherReply(Request):
    """The texts that all ranks gave in their AllGatherRequests."""

    texts: tuple[str, ...]
