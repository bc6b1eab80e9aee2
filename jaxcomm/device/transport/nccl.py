"""NCCL through CuPy's binding, versions 13 and 14."""

import contextlib
import functools
import math
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxcomm.core.events import Phase
from jaxcomm.core.task import Devices
from jaxcomm.core.text import name_devices
from jaxcomm.device.context import CheckContext
from jaxcomm.device.transport import cupy_device
from jaxcomm.device.transport.cupy_device import Buffer
from jaxcomm.device.transport.interface import SEND, ByRank, Message, Operation, TransportMissing
from jaxcomm.node.survey import libnccl

_REDUCTIONS = {
    "all-reduce": "NCCL_SUM",
    "all-reduce of maxima": "NCCL_MAX",
    "all-reduce of minima": "NCCL_MIN",
}
_IN_PROGRESS = 7
_SPIN_SECONDS = 0.05
_ABORT_SECONDS = 1.0


@functools.cache
def _binding() -> Any:
    try:
        binding = libnccl.import_binding()
    except ImportError as error:
        raise TransportMissing(f"CuPy cannot be imported: {' '.join(str(error).split())}") from None
    if not binding.available:
        raise TransportMissing("CuPy is installed, but cannot load libnccl.so.2")
    return binding


def version() -> int:
    """Returns the version of the loaded NCCL library: 22707 is 2.27.7."""
    return int(_binding().get_version())


def _id_to_text(unique_id: bytes | tuple[int, ...]) -> str:
    """Encodes NCCL's id: bytes in CuPy 14, and a tuple of possibly signed C chars in CuPy 13."""
    return unique_id.hex() if isinstance(unique_id, bytes) else ",".join(map(str, unique_id))


def _id_from_text(text: str) -> bytes | tuple[int, ...]:
    return tuple(map(int, text.split(","))) if "," in text else bytes.fromhex(text)


@contextlib.contextmanager
def _group() -> Iterator[None]:
    """Groups NCCL calls. An error leaves the group open, as the process is not used again."""
    _binding().groupStart()
    yield
    _binding().groupEnd()


class NcclTransport:
    name = "CuPy NCCL"

    def __init__(self, context: CheckContext) -> None:
        self._context = context
        context.phase("import CuPy and NCCL", "import")
        context.note("nccl", version())

    def connect(self, members: Devices) -> "_Communicator":
        context, binding = self._context, _binding()
        name = f"create the NCCL communicator of {name_devices(members)}"
        creating = Phase(name, "connect", members, starts_nccl=True)
        context.emit(creating)
        mine = _id_to_text(binding.get_unique_id()) if members[0] in context.own else ""
        unique_id = _id_from_text(max(context.gather("hand over NCCL's id", mine)))
        context.emit(creating)
        devices = {
            rank: cupy_device.CupyDevice(context.devices[position])
            for rank, position in enumerate(members)
            if position in context.own
        }
        ranks = {}
        # A constructor waits for all ranks, so one thread can only make several as a group.
        with _group() if len(devices) > 1 else contextlib.nullcontext():
            for rank, device in devices.items():
                with device.current():
                    handle = binding.NcclCommunicator(len(members), unique_id, rank)
                ranks[rank] = _Rank(handle, device)
        return _Communicator(members, ranks)


@dataclass(frozen=True)
class _Rank:
    handle: Any
    device: cupy_device.CupyDevice

    def transfer(self, call: str, buffer: Buffer, peer: int) -> None:
        """NCCL moves any type as bytes."""
        device, as_bytes = self.device, (buffer.nbytes, _binding().NCCL_UINT8)
        with device.current():
            getattr(self.handle, call)(device.address(buffer), *as_bytes, peer, device.stream)


@dataclass(frozen=True)
class _Communicator:
    members: Devices
    ranks: dict[int, _Rank]
    # The buffers of the last send that was awaited, which its receiver may not have yet.
    kept: deque[dict[int, Buffer]] = field(default_factory=lambda: deque(maxlen=1))

    def prepare(self, operation: Operation, sent: ByRank) -> "_Launch":
        sources = {rank: self.ranks[rank].device.borrow(array) for rank, array in sent.items()}
        targets = {
            rank: own.device.filled(operation.result_shape, operation.dtype)
            for rank, own in self.ranks.items()
            if rank in operation.sources
        }
        return _Launch(operation, self.ranks, sources, targets)

    def post(self, messages: Sequence[Message], wait: bool) -> list[jax.Array | None]:
        """Unless it waits, it overwrites each send's buffer as soon as the stream allows."""
        ends = [tuple(map(self.members.index, (m.sender, m.receiver))) for m in messages]
        sources, targets = {}, {}
        for number, (message, (a, b)) in enumerate(zip(messages, ends, strict=True)):
            if message.array is not None:
                sources[number] = self.ranks[a].device.copy(message.array)
            if b in self.ranks:
                targets[number] = self.ranks[b].device.poisoned(message.shape, message.dtype)
        with _group():
            for number, (a, b) in enumerate(ends):
                for buffers, rank, peer, call in ((sources, a, b, "send"), (targets, b, a, "recv")):
                    if number in buffers:
                        self.ranks[rank].transfer(call, buffers[number], peer)
        if wait:
            self.wait()
            self.kept.append(sources)
        else:
            for number, buffer in sources.items():
                self.ranks[ends[number][0]].device.poison(buffer)
        return [
            self.ranks[b].device.hand_over(targets[number]) if number in targets else None
            for number, (_, b) in enumerate(ends)
        ]

    def wait(self) -> None:
        _wait(self.ranks.values())

    def close(self, failed: bool) -> None:
        def release() -> None:
            self.kept.clear()
            for rank in self.ranks.values():
                with rank.device.current():
                    (rank.handle.abort if failed else rank.handle.destroy)()
                rank.device.free_unused()

        if not failed:
            return release()
        # An abort can hang too, and must not keep the first error from being reported.
        aborting = threading.Thread(target=release, daemon=True)
        aborting.start()
        aborting.join(_ABORT_SECONDS)


@dataclass(frozen=True)
class _Launch:
    operation: Operation
    ranks: dict[int, _Rank]
    sources: dict[int, Buffer]
    targets: dict[int, Buffer]

    def run(self, times: int) -> None:
        for _ in range(times):
            with _group():
                for rank, own in self.ranks.items():
                    with own.device.current():
                        self._enqueue(rank, own)
        _wait(self.ranks.values())

    def results(self) -> ByRank:
        return {rank: self.ranks[rank].device.hand_over(b) for rank, b in self.targets.items()}

    def _enqueue(self, rank: int, own: _Rank) -> None:
        binding, operation = _binding(), self.operation
        handle, stream = own.handle, own.device.stream
        dtype = getattr(binding, f"NCCL_{operation.dtype.upper()}")
        source = own.device.address(self.sources[rank]) if rank in self.sources else 0
        target = own.device.address(self.targets[rank]) if rank in self.targets else 0
        count = math.prod(operation.shape)  # in elements
        block = count // len(operation.members)
        if operation.kind == SEND:
            for sender, receiver in operation.routes:
                if sender == rank:
                    handle.send(source, count, dtype, receiver, stream)
                if receiver == rank:
                    handle.recv(target, count, dtype, sender, stream)
        elif operation.kind in _REDUCTIONS:
            how = getattr(binding, _REDUCTIONS[operation.kind])
            handle.allReduce(source, target, count, dtype, how, stream)
        elif operation.kind == "all-gather":
            handle.allGather(source, target, count, dtype, stream)
        elif operation.kind == "reduce-scatter":
            handle.reduceScatter(source, target, block, dtype, binding.NCCL_SUM, stream)
        elif operation.kind == "broadcast":
            handle.broadcast(source or target, target, count, dtype, operation.root, stream)
        elif operation.kind == "all-to-all":
            for peer in range(len(operation.members)):
                offset = peer * block * np.dtype(operation.dtype).itemsize
                handle.send(source + offset, block, dtype, peer, stream)
                handle.recv(target + offset, block, dtype, peer, stream)
        else:
            raise ValueError(f"NCCL has no {operation.kind}")


def _wait(ranks: Collection[_Rank]) -> None:
    """Polls, as synchronising would hide asynchronous errors. The supervisor times it out."""
    spin_until = time.monotonic() + _SPIN_SECONDS
    while True:
        finished = True
        for own in ranks:
            finished &= own.device.is_idle()  # ask every rank: one may wait for a failed one
            try:
                own.handle.check_async_error()
            except KeyError as status:  # CuPy has no name for NCCL's newer statuses
                if status.args != (_IN_PROGRESS,):
                    raise RuntimeError(f"NCCL failed with status {status}") from None
                finished = False
        if finished:
            return
        if time.monotonic() > spin_until:
            time.sleep(0.001)
