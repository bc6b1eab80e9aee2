"""Properties of the resharding plan."""

import math
from collections import Counter

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcomm.device.transport import tiles
from tests.core.test_planning import seeded


@st.composite
def placements(draw, first_device):
    axes = {"a": draw(st.integers(1, 4)), "b": draw(st.integers(1, 2))}
    devices = draw(st.permutations(range(first_device, first_device + math.prod(axes.values()))))
    specs = [(None, None), ("a", None), (None, "b"), ("a", "b"), ("b", "a"), (("b", "a"), None)]
    return tiles.Placement(tuple(devices), axes, draw(st.sampled_from(specs)))


SHAPE = (24, 24)
routes = given(placements(0), placements(100), st.booleans())


def index(box):
    return tuple(slice(*span) for span in box)


def planned(source, target, broadcast):
    return tiles.plan(source.boxes(SHAPE), target.boxes(SHAPE), broadcast)


@seeded
@given(placements(0))
def test_boxes_are_those_of_jax(placement):
    grid = np.array([jax.devices()[device] for device in placement.devices])
    mesh = Mesh(grid.reshape(tuple(placement.axes.values())), tuple(placement.axes))
    theirs = NamedSharding(mesh, PartitionSpec(*placement.spec)).devices_indices_map(SHAPE)
    spans = {d.id: tuple(part.indices(24)[:2] for part in parts) for d, parts in theirs.items()}
    assert placement.boxes(SHAPE) == spans


@seeded
@routes
def test_every_target_element_is_written_once_by_a_device_that_holds_it(source, target, broadcast):
    writes = {device: np.zeros(SHAPE, int) for device in target.devices}
    for transfer in (t for transfers in planned(source, target, broadcast) for t in transfers):
        held = np.zeros(SHAPE, bool)
        held[index(source.boxes(SHAPE)[transfer.sender])] = True
        assert held[index(transfer.tile)].all()
        assert broadcast or len(transfer.receivers) == 1
        for receiver in transfer.receivers:
            writes[receiver][index(transfer.tile)] += 1
    for device, box in target.boxes(SHAPE).items():
        writes[device][index(box)] -= 1
        assert not writes[device].any()


@seeded
@routes
def test_blocking_transfers_in_each_devices_own_order_cannot_deadlock(source, target, broadcast):
    queues = {device: [] for device in source.devices + target.devices}
    for transfers in planned(source, target, broadcast):
        devices = [device for t in transfers for device in (t.sender, *t.receivers)]
        assert len(set(devices)) == len(devices)
        assert len({tiles.shape_of(transfer.tile) for transfer in transfers}) == 1
        for transfer in transfers:
            for device in (transfer.sender, *transfer.receivers):
                queues[device].append(transfer)
    while heads := [queue[0] for queue in queues.values() if queue]:
        met = [t for t in heads if heads.count(t) == 1 + len(t.receivers)]
        assert met
        for device in (met[0].sender, *met[0].receivers):
            queues[device].pop(0)


@seeded
@routes
def test_replicas_share_the_sending(source, target, broadcast):
    load, largest = Counter(), 0
    for transfer in (t for transfers in planned(source, target, broadcast) for t in transfers):
        load[transfer.sender] += (size := math.prod(tiles.shape_of(transfer.tile)))
        largest = max(largest, size)
    boxes = source.boxes(SHAPE)
    for box in boxes.values():
        loads = [load[device] for device in boxes if boxes[device] == box]
        assert max(loads) - min(loads) <= largest
