"""p2p.*: messages between two processes, as between the stages of an Alpa pipeline.

It catches communicators that cannot be created, and links that hang or damage data under NCCL.
"""

import os

from jaxcomm.checks.programs.exchanges import Exchange
from jaxcomm.core.task import Devices
from jaxcomm.core.text import name_devices
from jaxcomm.device import oracles, payloads
from jaxcomm.device.context import CheckContext
from jaxcomm.device.transport import nccl
from jaxcomm.device.transport.interface import Message
from jaxcomm.device.transport.peers import Peers

_SHARES_A_GPU_SINCE = 23000
_WORDS_AT_ONCE = (payloads.SMALL_WORDS, 1 << 16, 1 << 20, 1 << 22)


def both_ways(context: CheckContext) -> None:
    with Peers(context, "transport") as peers:
        _messages(peers, context.task.devices, [(0, 1), (1, 0)])


def at_once(context: CheckContext) -> None:
    """Groups a send with a receive, as 1F1B does, and overwrites what was sent at once."""
    ends, seed = context.task.devices, context.task.seed
    with Peers(context, "transport") as peers:
        peers.connect(ends)
        for round_, words in enumerate(_WORDS_AT_ONCE):
            sent = {end: payloads.bits(seed, end, round_, words) for end in ends}
            own = {d: context.place("a payload", sent[d], context.alone(d)) for d in context.own}
            messages = [
                Message(a, b, (words,), "uint32", own.get(a)) for a, b in (ends, ends[::-1])
            ]
            what = f"uint32[{words}] both ways between {name_devices(ends)}"
            context.gather(f"send {what}", "")
            context.phase(f"send and receive {what}", "run" if round_ else "connect", ends)
            arrived = peers.post(ends, messages)
            peers.wait()
            for message, array in zip(messages, arrived, strict=True):
                if array is not None:
                    got, want = context.read(what, {"payload": array}), sent[message.sender]
                    context.record(what, "bitwise", ends, oracles.bitwise(got, {"payload": want}))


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
