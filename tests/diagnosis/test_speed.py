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


@pytest.mark.parametrize("last", [7, 40])
def test_links_that_stay_slow_leave_turns_for_the_others(last):
    task, asked = Task("p2p.timed", ((0,), (1,))), []

    def speeds():
        for end in range(1, last + 1):
            yield LinkSpeed(
                task, "NCCL", (0, end), 1.0, is_slow=end < last or (0, last) not in asked
            )

    async def measure(slow):
        assert len(slow) == 2
        asked.extend(each.link for each in slow)

    asyncio.run(remeasure_slow_links(speeds, measure, most=2))
    assert not list(speeds())[-1].is_slow
