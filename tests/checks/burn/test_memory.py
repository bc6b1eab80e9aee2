"""How much of a card an experiment on memory may fill."""

import math

import pytest

from jaxcomm.checks.programs.burn import memory

GIB = 1 << 30


@pytest.mark.parametrize(("held", "least", "most"), [(1, 1, 0.95 * 79), (40, 1, 2), (20, 1, 40)])
def test_another_job_is_left_room_to_grow(monkeypatch, held, least, most):
    room = (80 - held) * GIB
    monkeypatch.setattr(memory, "_free_and_held", lambda _: [(room, held * GIB)])
    monkeypatch.setattr(memory, "most_for_the_host", lambda _: math.inf)
    assert memory.most_for_an_experiment(None, room, least * GIB) == pytest.approx(most * GIB)
