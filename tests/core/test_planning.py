"""Properties of the pure parts of the plan and of the protocol."""

import contextlib
from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcomm.core import catalog, plan, wire
from jaxcomm.core.codec import DecodeError
from jaxcomm.core.errors import UsageError
from jaxcomm.core.faults import parse_fault
from jaxcomm.core.platforms import CPU
from jaxcomm.core.topology import Topology, avoiding, pair_rounds

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


@seeded
@given(st.integers(1, 40))
def test_rounds_hold_every_pair_once_and_no_device_twice(count):
    rounds = pair_rounds(tuple(range(count)))
    assert sorted(pair for pairs in rounds for pair in pairs) == list(combinations(range(count), 2))
    assert len(rounds) <= count
    assert all(len({end for pair in pairs for end in pair}) == 2 * len(pairs) for pairs in rounds)


@seeded
@given(st.integers(2, 64))
def test_every_device_is_planned_into_every_train_step(count):
    topology = Topology(tuple(range(count)), CPU, "full")
    for check in catalog.select("full", ["shard.*", "pipeline.*"], ()):
        tasks = plan.tasks_for(check, topology, 0)
        assert all(len(set(task.devices)) == len(task.devices) for task in tasks)
        used = {device for task in tasks for device in task.devices}
        assert used == (set(topology.devices) if count >= check.min_devices else set())


@seeded
@given(st.sets(st.sets(st.integers(0, 7), min_size=1, max_size=2).map(sorted).map(tuple)))
def test_subsets_avoid_bad_parts_and_leave_no_good_device_out(parts):
    subsets = avoiding(tuple(range(8)), parts)
    assert not any(set(part) <= set(subset) for part in parts for subset in subsets)
    assert {d for subset in subsets for d in subset} == {d for d in range(8) if (d,) not in parts}


@seeded
@given(st.from_regex(r"(nan|hang|x),(device|link)=[0-9\-]{1,4}(,unless=[A-Z=]*)?") | st.text())
def test_a_fault_is_refused_or_survives_printing(spec):
    with contextlib.suppress(UsageError):
        fault = parse_fault(spec)
        assert parse_fault(str(fault)) == fault


@seeded
@given(st.binary() | st.sampled_from([b"[]", b'{"type": []}', b'{"type": "Phase", "name": 1}']))
def test_a_garbled_message_is_refused(line):
    try:
        wire.load(line, wire.Message)
    except DecodeError:
        return
    raise AssertionError(line)
