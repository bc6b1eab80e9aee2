"""The planner of schedules, held against a simulation that shares no code with it."""

from collections import deque
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxcomm.checks.programs.pipeline import schedules
from jaxcomm.checks.programs.pipeline.schedules import GPIPE, INTERLEAVED, NAMES, ONE_F_ONE_B, Pass
from tests.core.test_planning import seeded


@st.composite
def any_schedule(draw):
    name, stages = draw(st.sampled_from(NAMES)), draw(st.integers(2, 16))
    whole_rounds = st.integers(1, 3).map(lambda rounds: rounds * stages)
    return schedules.named(
        name, stages, draw(whole_rounds if name == INTERLEAVED else st.integers(1, 40))
    )


def instructions(schedule):
    """Returns what each stage issues: passes, and groups of hops with one neighbour."""
    issued = [deque() for _ in schedule.orders]
    for tick in schedules.timetable(schedule):
        for work in tick.passes:
            issued[schedule.stage_of(work)].append(work)
        for (a, b), hops in tick.hops.items():
            issued[a].append((b, hops))
            issued[b].append((a, hops))
    return issued


def simulate(schedule, issued):
    """Runs the stages with no buffering: a group ends only when both its ends are at it."""
    last, done = schedule.chunks - 1, [set() for _ in issued]
    has = [{Pass(0, m) for m in range(schedule.micro_batches)}, *(set() for _ in issued[1:])]
    moved = True
    while moved:
        moved = False
        for stage, queue in enumerate(issued):
            while queue and isinstance(work := queue[0], Pass):
                assert work in has[stage] or (work.backward and work.chunk == last)
                assert not work.backward or replace(work, backward=False) in done[stage]
                done[stage].add(queue.popleft())
            if queue and issued[(peer := queue[0][0])] and issued[peer][0] == (stage, queue[0][1]):
                for source, taker in queue.popleft()[1]:
                    assert source in done[schedule.stage_of(source)]
                    step = -1 if source.backward else 1
                    assert taker == replace(source, chunk=source.chunk + step)
                    has[schedule.stage_of(taker)].add(taker)
                moved = issued[peer].popleft()
    return sum(map(len, done)), any(issued)


@seeded
@given(any_schedule())
def test_every_pass_runs_once_and_nothing_deadlocks_even_without_buffers(schedule):
    passes = 2 * schedule.chunks * schedule.micro_batches
    assert sum(map(len, schedule.orders)) == passes
    assert simulate(schedule, instructions(schedule)) == (passes, False)


@seeded
@given(any_schedule())
def test_the_passes_in_flight_are_bounded_as_published(schedule):
    stages, count = schedule.stages, schedule.micro_batches
    bounds = {
        GPIPE: lambda stage: count,
        ONE_F_ONE_B: lambda stage: min(stages - stage, count),
        INTERLEAVED: lambda stage: min(2 * (stages - stage - 1) + stages + 1, 2 * count),
    }
    assert schedule.in_flight() == list(map(bounds[schedule.name], range(stages)))


@pytest.mark.parametrize("name", [ONE_F_ONE_B, INTERLEAVED])
def test_every_boundary_of_1f1b_has_a_group_in_both_directions(name):
    for stages in range(2, 17):
        ticks = schedules.timetable(schedules.named(name, stages))
        both = {ends for tick in ticks for ends, hops in tick.hops.items() if len(hops) == 2}
        assert both == set(schedules.boundaries(ticks))


def test_an_order_that_waits_for_itself_is_refused():
    first, second = schedules.named(ONE_F_ONE_B, 2).orders
    with pytest.raises(schedules.Deadlock, match="stops before"):
        schedules.timetable(schedules.Schedule("odd", (first[::-1], second)))
    # The first stage wants a gradient before it sends what the second wants first.
    greedy = schedules.named(GPIPE, 2).orders[1]
    with pytest.raises(schedules.Deadlock):
        schedules.timetable(schedules.Schedule("odd", (first, greedy)))


def test_the_simulation_sees_groups_that_are_taken_in_different_orders():
    schedule = schedules.named(GPIPE, 2)
    issued = instructions(schedule)
    issued[1].rotate(-2)
    assert simulate(schedule, issued)[1]
