"""Runs tasks side by side, as far as the pool has room."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable

from jaxcomm.core.task import Task
from jaxcomm.core.trial import Trial
from jaxcomm.engine.cancellation import Halt
from jaxcomm.engine.local import usable_cores
from jaxcomm.engine.pool import Pool

# Each worker costs some 200 MB, and two already overlap most of the compilation.
CHECK_WORKERS = min(2, usable_cores())
# Experiments mostly wait, when they look for a hang.
EXPERIMENT_WORKERS = 5


async def dispatch(
    pool: Pool,
    queue: deque[Task],
    halt: Halt,
    busy: int,
    kept: int,
    pause_on: Callable[[Trial], object] = lambda _: False,
) -> AsyncIterator[Trial]:
    """Takes tasks off the queue and yields their trials. After a pause it starts no more.

    On virtual devices, at most `busy` processes work at once, and at most `kept` stay alive.
    """
    running: set[asyncio.Task[Trial]] = set()
    paused = False
    while True:
        while queue and not (paused or halt.reason) and pool.has_room(queue[0], busy):
            running.add(pool.start(queue.popleft(), kept))
        if not running:
            return
        finished, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        for trial in (each.result() for each in finished):
            paused |= bool(pause_on(trial))
            yield trial
