"""Which tasks may share the machine and its workers."""

import asyncio
from dataclasses import replace

from jaxcomm.checks.runner import TaskRunner
from jaxcomm.core import platforms
from jaxcomm.core.events import Outcome
from jaxcomm.core.task import Task
from jaxcomm.core.topology import Topology


class Pool:
    def __init__(self):
        self.environment, self.most_requests = {}, []

    def adopt(self, *_):
        pass

    async def run(self, specs, request, reuse, task):
        self.most_requests.append(reuse.most_requests)
        return (Outcome(),), 0.0


def test_an_experiment_on_memory_runs_alone_and_its_worker_is_not_kept():
    pool, plain = Pool(), Task("ordinal.memory", ((0,),), purpose="probe")
    runner = TaskRunner(pool, Topology((0, 1), platforms.CUDA), (0, 1))

    async def has_room_beside(task):
        running = runner.start(task, 2)
        has_room = runner.has_room(replace(task, groups=((1,),)), 2)
        await running
        return has_room

    assert asyncio.run(has_room_beside(plain))
    assert not asyncio.run(has_room_beside(replace(plain, taken=1 << 30)))
    assert pool.most_requests == [float("inf"), 1]
