"""p2p.*: messages between two processes, as between the stages of an Alpa pipeline.

It catches communicators that cannot be created, and links that hang or damage data under NCCL.
"""

import os

from jaxcomm.checks.programs.exchanges import Exchange
from jaxcomm.core.task import Devices
from jaxcomm.device import payloads
from jaxcomm.device.context import CheckContext
from jaxcomm.device.transport import nccl
from jaxcomm.device.transport.peers import Peers

_SHARES_A_GPU_SINCE = 23000


def both_ways(context: CheckContext) -> None:
    with Peers(context, "transport") as peers:
        _messages(peers, context.task.devices, [(0, 1), (1, 0)])


def between_nodes(context: CheckContext) -> None:
    """Pairs each GPU with its counterpart, as each may have its own network adapter."""
    near, far = context.task.groups
    with Peers(context, "transport") as peers:
        for rail in range(max(len(near), len(far))):
            _messages(peers, (near[rail % len(near)], far[rail % len(far)]), [(0, 1), (1, 0)])


def on_one_gpu(context: CheckContext) -> None:
    """Runs NCCL on a single GPU. It uses one process, so exclusive-process mode allows it."""
    (device,) = context.task.devices
    # NCCL refuses two ranks on one GPU if the user insists on reductions in the NVSwitch.
    os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_NVLS_ENABLE="0")
    with Peers(context, "transport") as peers:
        _messages(peers, (device,), [(0, 0)])
        # NCCL calls this experimental, so it stays out of the level that gates jobs.
        two_ranks = context.task.level == "full" and nccl.version() >= _SHARES_A_GPU_SINCE
        context.note("route", "two ranks on one GPU" if two_ranks else "one rank sends to itself")
        if two_ranks:
            _messages(peers, (device, device), [(0, 1), (1, 0)])


def _messages(peers: Peers, members: Devices, routes: list[tuple[int, int]]) -> None:
    # The second small message shows stale data.
    sizes = (
        payloads.SMALL_WORDS,
        payloads.SMALL_WORDS,
        payloads.large_words(peers.context.platform, 2),
    )
    for round_, words in enumerate(sizes):
        for route in routes:
            Exchange.message(peers, members, route, words, round_).run_and_judge()
