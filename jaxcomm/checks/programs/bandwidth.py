"""Timed operations for jaxcomm bandwidth. Values are verified outside the timed region."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial

from jaxcomm.checks.programs.exchanges import Exchange
from jaxcomm.core.events import Measurement
from jaxcomm.core.task import Devices
from jaxcomm.device.context import CheckContext
from jaxcomm.device.transport.peers import Path, Peers

_WORD = 4
_MOST_QUEUED, _LONGEST_QUEUE_SECONDS = 10, 0.1
# Python takes some 0.1 ms to dispatch an operation, which would dominate a short one.
_LEAST_SECONDS, _GROWTH = 0.5e-3, 8


def collectives(context: CheckContext, path: Path, operations: Sequence[str]) -> None:
    assert context.task.timing is not None
    members = context.task.devices
    # Every rank has at least one element of every block.
    sizes = context.task.timing.sizes(context.platform)
    blocks = sorted({math.ceil(size / _WORD / len(members)) for size in sizes})
    with Peers(context, path) as peers:
        for name in operations:
            of_size = partial(Exchange.collective, peers, members, name)
            for words in (block * len(members) for block in blocks):
                context.emit(last := _measure(of_size, words, members))
            if name == "all-reduce" and _is_too_quick(context, last):
                context.emit(_measure(of_size, _GROWTH * last.size // _WORD, members))


def pair(context: CheckContext, path: Path) -> None:
    with Peers(context, path) as peers:
        _both_ways(peers, context.task.devices)


def between_nodes(context: CheckContext) -> None:
    """Times each GPU with its counterpart, as each may have its own network adapter."""
    near, far = context.task.groups
    with Peers(context, "transport") as peers:
        for rail in range(1 if context.platform.virtual else max(len(near), len(far))):
            _both_ways(peers, (near[rail % len(near)], far[rail % len(far)]))


def _both_ways(peers: Peers, members: Devices) -> None:
    context = peers.context
    assert context.task.timing is not None
    words = math.ceil(context.task.timing.sizes(context.platform)[-1] / _WORD)
    for route in ((0, 1), (1, 0)):
        of_size = partial(Exchange.message, peers, members, route)
        measured = _measure(of_size, words, ends := tuple(members[rank] for rank in route))
        if route == (0, 1) and _is_too_quick(context, measured):
            measured = _measure(of_size, words := _GROWTH * words, ends)
        context.emit(measured)


def _is_too_quick(context: CheckContext, measured: Measurement) -> bool:
    """Tells whether to time a larger message. It never does if the user set the largest size."""
    timing = context.task.timing
    if context.platform.virtual or not timing or timing.largest or measured.wrong:
        seconds = math.inf
    else:
        seconds = measured.seconds
    return _slowest(context, seconds) < _LEAST_SECONDS


def _slowest(context: CheckContext, seconds: float) -> float:
    """Returns the longest time of any process, so that all of them make the same decision."""
    return max(map(float, context.gather("compare their times", repr(seconds))))


def _measure(of_size: Callable[[int, int], Exchange], words: int, devices: Devices) -> Measurement:
    exchange = of_size(words, 0)
    peers, context = exchange.peers, exchange.peers.context
    timing = context.task.timing
    assert timing is not None
    ready = exchange.prepare()
    # The very first run also connects, so it is never timed.
    warm = min(ready.run() for _ in range(1 + timing.warmup))
    queued = 1  # queuing programs without waiting can deadlock virtual devices
    if not context.platform.virtual:
        fitting = int(_LONGEST_QUEUE_SECONDS / max(_slowest(context, warm), 1e-6))
        queued = max(min(fitting, _MOST_QUEUED, timing.iterations), 1)
    times = [ready.run(queued) for _ in range(math.ceil(timing.iterations / queued))]
    # Timed runs reuse their buffers, so a last run with new data shows if transfers have stopped.
    wrong = exchange.judge(ready.results()) + of_size(words, 1).run_and_judge()
    typical, best, kind = statistics.median(times), min(times), exchange.operation.kind
    return Measurement(kind, peers.name, devices, words * _WORD, typical, best, wrong)
