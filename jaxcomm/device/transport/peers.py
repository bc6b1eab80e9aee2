"""Runs operations over a transport. Everything here is the same for every transport."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Literal

import jax

from jaxcomm.core.events import PhaseKind
from jaxcomm.core.task import Devices
from jaxcomm.device.collectives import COLLECTIVES
from jaxcomm.device.context import CheckContext
from jaxcomm.device.planted import Senders, Strike
from jaxcomm.device.transport.interface import (
    SEND,
    ByRank,
    Communicator,
    DevicePutTransport,
    Launch,
    Message,
    Operation,
    Transport,
)
from jaxcomm.device.transport.nccl import NcclTransport
from jaxcomm.device.transport.xla import XlaTransport

# "transport" is CuPy's NCCL on GPUs and gloo on CPUs. One never stands in for the other.
Path = Literal["transport", "xla", "device_put"]


class RanksDisagree(Exception):
    """The ranks were about to run different operations."""


class Peers:
    """A task's processes. All make the same calls, even those with no part in an operation."""

    def __init__(self, context: CheckContext, path: Path) -> None:
        self.context = context
        self._transport: Transport
        if path == "device_put":
            self._transport = DevicePutTransport(context)
        elif path == "transport" and context.platform.uses_nccl:
            self._transport = NcclTransport(context)
        else:
            self._transport = XlaTransport(context)
        self.name = self._transport.name
        if path != "device_put":
            context.note("transport", self.name)
        self._communicators: dict[Devices, Communicator] = {}
        self._routes_used: set[Hashable] = set()

    def __enter__(self) -> "Peers":
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if error is None:
            self._agree("finish")  # no rank may hang up while another still receives
        for members, communicator in self._communicators.items():
            if error is None:
                self.context.phase("close the communicator", "connect", members)
            communicator.close(failed=error is not None)

    def connect(self, members: Devices) -> None:
        if members not in self._communicators:
            self._communicators[members] = self._transport.connect(members)

    def post(
        self, members: Devices, messages: Sequence[Message], wait: bool = False
    ) -> list[jax.Array | None]:
        """Queues messages as one group, between devices that are connected.

        Only the processes of those devices call it, and they ask the supervisor nothing. If it is
        to `wait`, the host reads what arrives.
        """
        strikes = [self._strike(replace(message, array=None)) for message in messages]
        for strike in strikes:
            strike.disturb()
        arrived = self._communicators[members].post(messages, wait)
        if wait:
            jax.device_get(arrived)
        return [strike.after(array) for strike, array in zip(strikes, arrived, strict=True)]

    def wait(self) -> None:
        for communicator in self._communicators.values():
            communicator.wait()

    def _strike(self, route: Message) -> Strike:
        ends = {route.receiver: (route.sender,), route.sender: (route.receiver,)}
        own = {end: other for end, other in ends.items() if end in self.context.own}
        return self.context.faults.strike(route, own, lambda: route.size)

    def prepare(self, operation: Operation, sent: ByRank) -> "PreparedOperation":
        context, members = self.context, operation.members
        own = tuple(device for device in _involved(operation) if device in context.own)
        context.phase(f"get ready for {operation}", "run", own)
        buffer, senders = (operation.kind, operation.routes), _senders(context, operation)
        strike = context.faults.strike(buffer, senders, lambda: operation.sent_bytes)
        strike.disturb(of_links=False)
        # Mismatched collectives can return wrong values with no error, so the ranks compare first.
        self._agree(repr(operation))
        self.connect(members)
        launch = None
        if context.own.intersection(members):
            if operation.kind not in (SEND, "broadcast"):  # in which a rank may send nothing
                sent = strike.before_collectives(sent, COLLECTIVES[operation.kind].reduces)
            context.phase(f"set up {operation}", "compile", own)
            launch = self._communicators[members].prepare(operation, sent)
        context.gather(f"start {operation}", "")
        # NCCL connects ranks in their first operation of a kind.
        route = (members, operation.kind, operation.routes)
        ready = PreparedOperation(context, operation, launch, strike, route in self._routes_used)
        self._routes_used.add(route)
        return ready

    def exchange(self, operation: Operation, sent: ByRank) -> ByRank:
        ready = self.prepare(operation, sent)
        ready.run()
        return ready.results()

    def _agree(self, plan: str) -> None:
        plans = self.context.gather("compare the next operation", plan)
        if len(set(plans)) > 1:
            raise RanksDisagree("; ".join(f"rank {n}: {each}" for n, each in enumerate(plans)))


@dataclass
class PreparedOperation:
    context: CheckContext
    operation: Operation
    launch: Launch | None  # None in a process that holds none of the ranks
    strike: Strike
    has_run: bool = False

    def run(self, times: int = 1) -> float:
        """Runs the operation `times` times, and returns the mean seconds per run."""
        if self.launch is None:
            return 0.0
        context = self.context
        kind: PhaseKind = "connect" if context.platform.uses_nccl and not self.has_run else "run"
        context.phase(f"{self._verb()} {self.operation}", kind, _involved(self.operation))
        self.has_run = True
        with self.strike.running() as clock:
            self.launch.run(times)
        return clock.seconds / times

    def results(self) -> ByRank:
        if self.launch is None:
            return {}
        received: ByRank = self.strike.after(self.launch.results())
        return received

    def _verb(self) -> str:
        members, own = self.operation.members, self.context.own
        sends = any(members[sender] in own for sender, _ in self.operation.routes)
        receives = any(members[receiver] in own for _, receiver in self.operation.routes)
        return " and ".join(["send"] * sends + ["receive"] * receives) or "run"


def _involved(operation: Operation) -> Devices:
    ranks = {*operation.sources, *(n for each in operation.sources.values() for n in each)}
    return tuple(dict.fromkeys(operation.members[rank] for rank in sorted(ranks)))


def _senders(context: CheckContext, operation: Operation) -> Senders:
    """Maps each device of this process to the devices that it exchanges data with."""
    members = operation.members
    partners: dict[int, set[int]] = {}
    for receiver, sources in operation.sources.items():
        for source in sources:
            partners.setdefault(members[receiver], set()).add(members[source])
            partners.setdefault(members[source], set()).add(members[receiver])
    return {device: others for device, others in partners.items() if device in context.own}
