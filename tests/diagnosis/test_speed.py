import asyncio
from itertools import combinations

import pytest

from jaxcomm.cluster.speeds import of_slow_links
from jaxcomm.core.report import NodeSummary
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


def test_links_that_stay_slow_leave_turns_for_the_others():
    task, asked = Task("p2p.timed", ((0,), (1,))), []

    def speeds():
        for end in range(1, 8):
            yield LinkSpeed(task, "NCCL", (0, end), 1.0, is_slow=end < 7 or (0, 7) not in asked)

    async def measure(slow):
        assert len(slow) == 2
        asked.extend(each.link for each in slow)

    asyncio.run(remeasure_slow_links(speeds, measure, most=2))
    assert not list(speeds())[-1].is_slow


def test_a_link_that_got_no_second_measurement_is_not_accused():
    task = Task("p2p.timed", ((0,), (1,)))
    nodes = [NodeSummary(f"n{n}", "pass", "", devices=(n,)) for n in range(14)]
    links = [
        LinkSpeed(task, "NCCL", (a, b), 1.0, is_slow=b == a + 7)
        for a, b in combinations(range(14), 2)
    ]

    async def measure(slow):
        assert len(slow) == 1

    unsure = asyncio.run(remeasure_slow_links(lambda: links, measure, most=1))
    assert unsure == {(5, 12), (6, 13)}
    *named, counted = of_slow_links(links, nodes, unsure)
    assert {pair for found in named for pair in found.links} == {(n, n + 7) for n in range(5)}
    assert (counted.severity, counted.links, counted.nodes) == ("warn", (), ())
