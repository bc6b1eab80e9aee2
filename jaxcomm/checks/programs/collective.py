"""collective.*: collectives on payloads whose result is known to the bit.

It catches lost contributions; stale, misrouted or corrupted data; and roots that are counted in
the wrong group. One collective does not cross every link; copy.* and p2p.* do.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxcomm.checks.programs.exchanges import Exchange
from jaxcomm.core.events import Mismatch
from jaxcomm.device import compat, oracles, payloads
from jaxcomm.device.collectives import AXIS, COLLECTIVES, Payloads
from jaxcomm.device.context import CheckContext
from jaxcomm.device.shards import HostShard
from jaxcomm.device.transport.peers import Path, Peers
from jaxcomm.models.problem import Array, Tree

_ROUNDS = 2  # the second shows stale data


def in_one_process(context: CheckContext, operations: Sequence[str], large: bool = False) -> None:
    devices = context.task.devices
    words = payloads.large_words(context.platform, len(devices)) if large else payloads.SMALL_WORDS
    # Sums of integers wrap around and so use every bit; training sums floats. Both are tried.
    of_sums = ("float32",) if large else ("float32", "uint32")
    counts = {
        (name, dtype): words
        for name in operations
        for dtype in (of_sums if COLLECTIVES[name].reduces else ("uint32",))
    }
    what = operations[0] if len(operations) == 1 else "collectives"
    for round_ in range(_ROUNDS):
        moves, reductions = exchange(context, what, counts, round_)
        context.record(
            what, "bitwise", devices, oracles.first_of_each_device([*reductions, *moves])
        )


def exchange(
    context: CheckContext, what: str, counts: Mapping[tuple[str, str], int], round_: int
) -> tuple[list[Mismatch], list[Mismatch]]:
    """Runs collectives in one program. `counts` has the elements for each, by name and type.

    It returns what is wrong in those that only move data, and in those that reduce.
    """
    devices, seed = context.task.devices, context.task.seed
    data = {
        f"{name}/{dtype}": Payloads(COLLECTIVES[name], seed, round_, len(devices), count, dtype)
        for (name, dtype), count in counts.items()
    }
    kinds = {leaf: each.collective for leaf, each in data.items()}
    mesh, spec = context.mesh(devices, {AXIS: len(devices)}), PartitionSpec(AXIS)
    by_rank = NamedSharding(mesh, spec)

    def on_devices(sent: Tree, _poison: Tree) -> Tree:
        return {leaf: kinds[leaf].on_device(x[0], 0)[None] for leaf, x in sent.items()}

    sent = context.place_by_device("payloads", functools.partial(_sent, data), by_rank)
    likes = {leaf: ((len(devices), *data[leaf].result_shape), x.dtype) for leaf, x in sent.items()}
    arguments = (sent, context.poisoned(likes, by_rank))
    # Donating the poisoned arrays makes them the buffers that the results are written to.
    program = context.compile(
        what,
        compat.shard_map(on_devices, mesh, spec, spec),
        arguments,
        dict.fromkeys(data, by_rank),
        [each.opcodes for each in kinds.values()],
        donate=(1,),
    )
    wrong: tuple[list[Mismatch], list[Mismatch]] = ([], [])
    for rank, got in enumerate(context.read_by_device(what, context.run(program, *arguments))):
        for leaf, of_leaf in data.items():
            want, origin = _in_every_row(of_leaf, rank), functools.partial(_origin, data, rank)
            wrong[kinds[leaf].reduces].extend(
                oracles.exact({leaf: got[leaf]}, {leaf: want}, origin)
            )
    return wrong


def _sent(data: dict[str, Payloads], rank: int) -> Tree:
    return {leaf: of_leaf.sent(rank)[None] for leaf, of_leaf in data.items()}


def _in_every_row(data: Payloads, rank: int) -> Array:
    """Broadcasts this rank's expected row to the full shape, as only that row is compared."""
    row = data.expected(rank)
    return np.broadcast_to(row, (data.ranks, *row.shape))


def _origin(data: dict[str, Payloads], rank: int, leaf: str, shard: HostShard, wrong: Array) -> str:
    now, lookalikes = data[leaf], {}
    if now.round_:
        before = replace(now, round_=now.round_ - 1)
        lookalikes[oracles.STALE] = {leaf: _in_every_row(before, rank)}
    tracers = (oracles.origin_finder({leaf: now.expected(n)}, lookalikes) for n in range(now.ranks))
    return next(filter(None, (trace(leaf, shard, wrong) for trace in tracers)), "")


def between_processes(context: CheckContext, path: Path, operations: Sequence[str]) -> None:
    """Runs on all ranks, then without the first process, so group and global ranks differ."""
    everyone = context.task.devices
    subgroup = everyone[len(context.task.groups[0]) :]
    with Peers(context, path) as peers:
        for members in [everyone] + [subgroup] * (len(context.task.groups) > 2):
            for name in operations:
                roots = sorted({1, len(members) - 1}) if name == "broadcast" else [0]
                for round_, root in enumerate(roots):
                    words = payloads.SMALL_WORDS * len(members)
                    Exchange.collective(peers, members, name, words, round_, root).run_and_judge()
