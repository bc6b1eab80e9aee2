"""XLA's own collectives. Between processes they run over jax.distributed: on CPUs, by gloo."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcomm.core.catalog import BY_ID
from jaxcomm.core.task import Devices
from jaxcomm.device import compat, payloads
from jaxcomm.device.collectives import AXIS, COLLECTIVES
from jaxcomm.device.context import CheckContext
from jaxcomm.device.transport.interface import SEND, ByRank, Message, Operation


class XlaTransport:
    def __init__(self, context: CheckContext) -> None:
        self._context = context
        self.name = "gloo" if context.platform.virtual and len(context.task.groups) > 1 else "XLA"

    def connect(self, members: Devices) -> "_Communicator":
        return _Communicator(self._context, members)


class _Communicator:
    """A communicator that is only a mesh, as XLA connects the ranks in their first operation."""

    def __init__(self, context: CheckContext, members: Devices) -> None:
        self._context, self._members = context, members
        self._mesh = context.mesh(members, {AXIS: len(members)})
        self._moves_only = BY_ID[context.task.check].moves_only

    def prepare(self, operation: Operation, sent: ByRank) -> "_Launch":
        unused = payloads.poison(operation.shape, np.dtype(operation.dtype))
        ranks = {d: n for n, d in enumerate(self._mesh.devices) if d in self._mesh.local_devices}
        shards = [jax.device_put(sent.get(rank, unused), device) for device, rank in ranks.items()]
        computes = operation.kind != SEND and not self._moves_only
        whole, executable = _compiled(operation, self._mesh, "full" if computes else "least")
        array = jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, shards)
        wanted = {device: rank for device, rank in ranks.items() if rank in operation.sources}
        return _Launch(executable, jax.block_until_ready(array), wanted)

    def post(self, messages: Sequence[Message], wait: bool) -> list[jax.Array | None]:
        """Waits in any case, as queued programs can deadlock virtual devices."""
        arrived: dict[int, jax.Array | None] = {}
        for operation, by_sender in _rounds(self._members, messages):
            sent = {rank: messages[number].array for rank, number in by_sender.items()}
            with self._context.aside("set up the transfers", "compile"):
                launch = self.prepare(operation, {n: x for n, x in sent.items() if x is not None})
            launch.run(1)
            results = launch.results()
            arrived |= {by_sender[a]: results.get(b) for a, b in operation.routes if a in sent}
        return [arrived[number] for number in range(len(messages))]

    def wait(self) -> None:
        """Nothing is left queued."""

    def close(self, failed: bool) -> None:
        """XLA keeps its connections until the process ends."""


def _rounds(
    members: Devices, messages: Sequence[Message]
) -> list[tuple[Operation, dict[int, int]]]:
    """Packs messages into permutations, and gives the number of each sender's message.

    Partners always swap, so that one program serves either direction and both.
    """
    rounds: dict[Any, list[tuple[dict[int, int], dict[int, int]]]] = {}
    for number, message in enumerate(messages):
        a, b = members.index(message.sender), members.index(message.receiver)
        alike = rounds.setdefault((message.shape, message.dtype), [])
        free = (r for r in alike if a not in r[1] and (r[0].get(a, b), r[0].get(b, a)) == (b, a))
        if (chosen := next(free, None)) is None:
            alike.append(chosen := ({}, {}))
        partners, by_sender = chosen
        partners[a], partners[b], by_sender[a] = b, a, number
    return [
        (Operation(SEND, members, shape, dtype, tuple(sorted(partners.items()))), by_sender)
        for (shape, dtype), alike in rounds.items()
        for partners, by_sender in alike
    ]


class _Launch:
    def __init__(self, executable: Any, array: jax.Array, ranks: dict[Any, int]) -> None:
        self._executable, self._array, self._ranks = executable, array, ranks

    def run(self, times: int) -> None:
        for _ in range(times):
            self._result = self._executable(self._array)
        self._result.block_until_ready()

    def results(self) -> ByRank:
        shards = self._result.addressable_shards
        return {self._ranks[s.device]: s.data for s in shards if s.device in self._ranks}


@functools.lru_cache(maxsize=128)
def _compiled(
    operation: Operation, mesh: Mesh, effort: compat.Effort
) -> tuple[jax.ShapeDtypeStruct, Any]:
    """Compiles the operation for the ranks' arrays concatenated along their first dimension."""

    def on_device(x: jax.Array) -> Any:
        if operation.kind == SEND:
            return lax.ppermute(x, AXIS, operation.routes)
        return COLLECTIVES[operation.kind].on_device(x, operation.root)

    spec, (rows, *rest) = PartitionSpec(AXIS), operation.shape
    sharding = NamedSharding(mesh, spec)
    whole = jax.ShapeDtypeStruct((rows * mesh.size, *rest), operation.dtype, sharding=sharding)
    program = jax.jit(compat.shard_map(on_device, mesh, spec, spec), out_shardings=sharding)
    return whole, compat.compiled(program.lower(whole), effort)
