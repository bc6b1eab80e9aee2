import asyncio

import pytest

from jaxcomm.core.task import Task
from jaxcomm.diagnosis.speed import LinkSpeed, remeasure_slow_links


@pytest.mark.parametrize(("spoiled", "repeats"), [(0, 0), (1, 1), (5, 5), (100, 5)])
def test_a_link_is_measured_again_only_while_it_seems_slow(spoiled, repeats):
    task, asked = Task("p2p.timed", ((0,), (1,))), []

    def speeds():
        yield LinkSpeed(task, "NCCL", (0, 1), 1.0, is_slow=len(asked) < spoiled)
        yield LinkSpeed(task, "NCCL", (0, 2), 9.0)

    async def measure(slow):
        asked.append([each.link for each in slow])

    asyncio.run(remeasure_slow_links(speeds, measure))
    assert asked == [[(0, 1)]] * repeats
