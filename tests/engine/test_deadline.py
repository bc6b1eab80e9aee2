"""What the watcher makes of a worker that has not finished when the run's deadline comes."""

import asyncio
import os
import subprocess
import sys
import time

import pytest

from jaxcomm.core.events import Phase
from jaxcomm.core.report import Progress
from jaxcomm.engine.cancellation import Cancellation
from jaxcomm.engine.process import SAMPLE_SECONDS, ActivityMeter, Worker
from jaxcomm.engine.watch import Watcher

DEADLINE, TIMEOUT = 2.4, 1.0  # as with 50 and 20, no phase but a run has had all its time
COLLECTIVE = Phase("run the program", "connect", (0, 1))


class Unfinished(Worker):
    """It enters `phase` after so many seconds, and stays there."""

    def __init__(self, phase, doing, after=0.0, log=""):
        super().__init__()
        self._doing = doing
        asyncio.get_running_loop().call_later(after, self.inbox.append, phase)
        self.hear("log", log.encode())

    def activity(self):
        return self._doing

    def is_stopped(self):
        return False

    def send_line(self, line): ...
    def drain(self): ...
    def ask_for_stack(self): ...
    def kill(self): ...


async def ending(*workers, timeout=TIMEOUT, signal=False, **settings):
    cancellation = Cancellation(None if signal else DEADLINE)
    if signal:
        asyncio.get_running_loop().call_later(DEADLINE, cancellation.request, "SIGTERM")
    watcher = Watcher(timeout, cancellation, Progress(), **settings)
    outcomes = await watcher.follow(workers, Phase("start Python", "import"))
    return outcomes[0].breakdown.ending


def test_only_a_worker_that_was_stuck_for_most_of_the_deadline_hangs():
    start, compiling = Phase("start the backend", "start"), Phase("compile", "compile")
    importing, waiting = Phase("import jax", "import"), Phase("wait for the others", "wait")
    creating = Phase("create the communicator", "connect", (0, 1), starts_nccl=True)

    async def all_at_once():
        hung = {
            "NVML": ending(Unfinished(Phase("start NVML", "connect"), "idle")),
            "a start that sleeps": ending(Unfinished(start, "idle")),
            "a start that spins": ending(Unfinished(start, "computing")),
            "a collective that spins": ending(Unfinished(COLLECTIVE, "computing")),
            "an import that sleeps": ending(Unfinished(importing, "idle")),
        }
        cut_short = {
            "compiling": ending(Unfinished(compiling, "computing")),
            "a slow disk": ending(Unfinished(importing, "loading")),
            "a start that loads": ending(Unfinished(start, "loading")),
            "NCCL's start, by CuPy": ending(Unfinished(creating, "idle")),
            "NCCL's start, by XLA": ending(Unfinished(COLLECTIVE, "idle", log="NCCL version 2\n")),
            "its peer compiles": ending(
                Unfinished(waiting, "idle"), Unfinished(compiling, "computing")
            ),
            "a phase that began late": ending(Unfinished(COLLECTIVE, "idle", after=1.5)),
            "less than a time-out": ending(Unfinished(start, "idle"), timeout=20),
            "a signal": ending(Unfinished(start, "idle"), signal=True),
            "a user's program": ending(Unfinished(COLLECTIVE, "computing"), knows_the_work=False),
        }
        cases = hung | cut_short
        got = dict(zip(cases, await asyncio.gather(*cases.values()), strict=True))
        assert got == dict.fromkeys(hung, "hang") | dict.fromkeys(cut_short, "interrupted")

    asyncio.run(all_at_once())


@pytest.mark.parametrize(
    ("step", "activity"),
    [
        ("time.sleep(999)", "idle"),
        ("pass", "computing"),
        ("os.pread(file, 2048, 0); time.sleep(0.1)", "loading"),
    ],
)
def test_the_meter_tells_sleeping_spinning_and_slow_reading_apart(step, activity):
    source = (
        "import os, sys, time; file = os.open(sys.executable, 0)\n"
        f"print(os.readlink('/proc/self'), flush=True)\nwhile True: {step}"
    )
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as process:
        try:
            meter, proc_id = ActivityMeter(), os.fsdecode(process.stdout.readline().strip())
            for _ in range(2):  # the first sample holds Python's start
                time.sleep(SAMPLE_SECONDS)
                seen = meter.read(proc_id)
        finally:
            process.kill()
    assert seen == activity
