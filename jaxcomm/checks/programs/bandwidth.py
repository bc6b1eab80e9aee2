"""Timed operations for jaxcomm bandwidth. Values are verified outside the timed region."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial

from jaxcomm.checks.programs.exchanges import Exchange
from jaxcomm.core.events import Measurement
from jaxcomm.device.context import CheckContext
from jaxcomm.device.transport.peers import Path, Peers

_WORD = 4


def collectives(context: CheckContext, path: Path, operations: Sequence[str]) -> None:
    assert context.task.timing is not None
    members = context.task.devices
    # Every rank has at least one element of every block.
    sizes = context.task.timing.sizes(context.platform)
    blocks = sorted({math.ceil(size / _WORD / len(members)) for size in sizes})
    with Peers(context, path) as peers:
        for name in operations:
            for words in (block * len(members) for block in blocks):
                _measure(partial(Exchange.collective, peers, members, name, words), words, members)


def pair(context: CheckContext, path: Path) -> None:
    assert context.task.timing is not None
    members, words = (
        context.task.devices,
        math.ceil(context.task.timing.sizes(context.platform)[-1] / _WORD),
    )
    with Peers(context, path) as peers:
        for route in ((0, 1), (1, 0)):
            ends = tuple(members[rank] for rank in route)
            _measure(partial(Exchange.message, peers, members, route, words), words, ends)


def _measure(of_round: Callable[[int], Exchange], words: int, devices: tuple[int, ...]) -> None:
    exchange = of_round(0)
    peers, timing = exchange.peers, exchange.peers.context.task.timing
    assert timing is not None
    ready = exchange.prepare()
    # The very first run also connects, so it is never timed.
    times = [ready.run() for _ in range(1 + timing.warmup + timing.iterations)]
    times = times[-timing.iterations :]
    # The timed runs share their buffers, so a last one with new ones shows if they stopped working.
    wrong = exchange.judge(ready.results()) + of_round(1).run_and_judge()
    typical, best = statistics.median(times), min(times)
    kind, size = exchange.operation.kind, words * _WORD
    peers.context.emit(Measurement(kind, peers.name, devices, size, typical, best, wrong))
