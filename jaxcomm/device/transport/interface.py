"""What a transport must do. A rank is one device; a process may drive several."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import jax
import numpy as np

from jaxcomm.core.task import Devices
from jaxcomm.core.text import name_devices, some
from jaxcomm.device.compat import JaxDevice
from jaxcomm.device.context import CheckContext

SEND = "send"
ByRank = dict[int, jax.Array]  # single-device arrays of this process's ranks


@dataclass(frozen=True)
class Operation:
    """A send or a collective, described alike by every rank."""

    kind: str  # SEND, or the name of a collective
    members: Devices  # the communicator's devices, by rank
    shape: tuple[int, ...]  # of what each sender starts with
    dtype: str
    routes: tuple[tuple[int, int], ...] = ()  # of a SEND: ranks of senders and receivers
    root: int = 0  # a rank within this communicator

    def __str__(self) -> str:
        data = f"{self.dtype}{list(self.shape)}"
        if self.kind == SEND:
            hops = (f"{self.members[a]} to {self.members[b]}" for a, b in self.routes)
            return f"{data} from device {some(hops, 4)}"
        root = f" from rank {self.root}" if self.kind == "broadcast" else ""
        return f"{self.kind} of {data}{root} on {name_devices(self.members)}"

    @property
    def sent_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def result_shape(self) -> tuple[int, ...]:
        if self.kind == "all-gather":
            return (len(self.members), *self.shape)
        return self.shape[1:] if self.kind == "reduce-scatter" else self.shape

    @property
    def sources(self) -> dict[int, tuple[int, ...]]:
        """Maps each rank that gets a result to the ranks that contribute to it."""
        if self.kind == SEND:
            return {receiver: (sender,) for sender, receiver in self.routes}
        ranks = tuple(range(len(self.members)))
        return dict.fromkeys(ranks, ranks)


@dataclass(frozen=True)
class Message:
    """One buffer on its way between two devices. Only the sender's process has the array."""

    sender: int
    receiver: int
    shape: tuple[int, ...]
    dtype: str
    array: jax.Array | None = field(default=None, compare=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Launch(Protocol):
    """An operation whose buffers are ready, so that it can be run and timed repeatedly."""

    def run(self, times: int) -> None:
        """Queues the operation `times` times, and waits for this process's ranks to finish."""

    def results(self) -> ByRank: ...


class Communicator(Protocol):
    def prepare(self, operation: Operation, sent: ByRank) -> Launch:
        """Does the setup that needs no peer. Ranks that send nothing are absent from `sent`."""

    def post(self, messages: Sequence[Message], wait: bool) -> list[jax.Array | None]:
        """Queues the messages as one group. Returns those to this process, which JAX may use.

        The caller keeps all these arrays until the transfers and their readers have finished.
        """

    def wait(self) -> None:
        """Waits for all that was posted."""

    def close(self, failed: bool) -> None: ...


class Transport(Protocol):
    name: str

    def connect(self, members: Devices) -> Communicator:
        """Every process of the task calls this, even one that holds none of the members."""


class TransportMissing(Exception):
    """The transport's libraries are not installed."""


class DevicePutTransport:
    """A send-only transport with no connections, which is therefore its own communicator."""

    name = "device_put"

    def __init__(self, context: CheckContext) -> None:
        self._devices = context.devices

    def connect(self, members: Devices) -> "DevicePutTransport":
        return self

    def prepare(self, operation: Operation, sent: ByRank) -> "_Launch":
        members = operation.members
        return _Launch({b: (sent[a], self._devices[members[b]]) for a, b in operation.routes})

    def post(self, messages: Sequence[Message], wait: bool) -> list[jax.Array | None]:
        targets = [self._devices[message.receiver] for message in messages]
        return list(jax.device_put([message.array for message in messages], targets))

    def wait(self) -> None:
        """JAX orders its own copies."""

    def close(self, failed: bool) -> None:
        """There is nothing to release."""


@dataclass
class _Launch:
    copies: dict[int, tuple[jax.Array, JaxDevice]]
    arrived: ByRank = field(default_factory=dict)

    def run(self, times: int) -> None:
        # Copies may take different streams, so each is awaited.
        copied = [
            {r: jax.device_put(*copy) for r, copy in self.copies.items()} for _ in range(times)
        ]
        self.arrived = jax.block_until_ready(copied)[-1]

    def results(self) -> ByRank:
        return self.arrived
