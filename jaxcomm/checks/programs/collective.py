"""collective.*: collectives on payloads whose result is known to the bit.

It catches lost contributions; stale, misrouted or corrupted data; and roots that are counted in
the wrong group. One collective does not cross every link; copy.* and p2p.* do.
"""

import functools
from collections.abc import Sequence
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
    devices, seed = context.task.devices, context.task.seed
    words = payloads.large_words(context.platform, len(devices)) if large else payloads.SMALL_WORDS
    # Sums of integers wrap around and so use every bit; training sums floats. Both are tried.
    leaves = {
        f"{name}/{'float32' if floats else 'uint32'}": (COLLECTIVES[name], floats)
        for name in operations
        for floats in ((True, False)[: 1 if large else 2] if COLLECTIVES[name].reduces else [False])
    }
    what = operations[0] if len(operations) == 1 else "collectives"
    mesh, spec = context.mesh(devices, {AXIS: len(devices)}), PartitionSpec(AXIS)
    by_rank = NamedSharding(mesh, spec)

    def exchange(sent: Tree, _poison: Tree) -> Tree:
        return {leaf: leaves[leaf][0].on_device(x[0], 0)[None] for leaf, x in sent.items()}

    def one_round(round_: int) -> None:
        data = {
            leaf: Payloads(collective, seed, round_, len(devices), words, floats)
            for leaf, (collective, floats) in leaves.items()
        }
        arguments = context.place_by_device("payloads", functools.partial(_operands, data), by_rank)
        # Donating the poisoned arrays makes them the buffers that the results are written to.
        program = context.compile(
            what,
            compat.shard_map(exchange, mesh, spec, spec),
            arguments,
            dict.fromkeys(leaves, by_rank),
            [COLLECTIVES[name].opcodes for name in operations],
            donate=(1,),
        )
        mismatches: list[Mismatch] = []
        for rank, got in enumerate(context.read_by_device(what, context.run(program, *arguments))):
            want = {leaf: _in_every_row(of_leaf, rank) for leaf, of_leaf in data.items()}
            mismatches += oracles.exact(got, want, functools.partial(_origin, data, rank))
        context.record(what, "bitwise", devices, tuple(mismatches))

    for round_ in range(_ROUNDS):
        one_round(round_)  # a function, so that its arrays are freed before the next round


def _operands(data: dict[str, Payloads], rank: int) -> tuple[Tree, Tree]:
    sent = {leaf: of_leaf.sent(rank)[None] for leaf, of_leaf in data.items()}
    return sent, {
        leaf: payloads.poison((1, *data[leaf].result_shape), x.dtype) for leaf, x in sent.items()
    }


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
