"""Which loads are steady enough to heat a card."""

from types import SimpleNamespace

import pytest

from jaxcomm.checks.programs import load

# The seconds until a batch ends, and those that the host timed of it if it was arithmetic.
PRODUCTS, MEMORY, PAUSE = (0.25, 0.25), (0.25, None), (15, None)


@pytest.mark.parametrize(
    ("seconds", "batches", "is_enough"),
    [
        (60, [PRODUCTS, MEMORY] * 120, True),
        (60, [PRODUCTS] * 100 + [PAUSE] + [PRODUCTS] * 140, False),
        (60, [PRODUCTS] * 100 + [PAUSE] + [PRODUCTS] * 240, True),
        (60, [PRODUCTS] * 180 + [PAUSE], False),
        (600, [(1.9, 0.25)] * 320, False),
        (600, [PRODUCTS] + [(1.9, 1.9)] * 320, False),
        (600, [MEMORY] * 2000 + [PRODUCTS, PAUSE] * 7, False),
        (3600, [PRODUCTS] * 600 + [PRODUCTS, PAUSE] * 230, False),
        (3600, ([PRODUCTS] * 1400 + [PAUSE]) * 10, True),
    ],
    ids=[
        "steady",
        "one pause",
        "made up for",
        "a pause at the end",
        "a starved host",
        "a host that wakes late",
        "only memory is steady",
        "mostly paused",
        "seldom paused",
    ],
)
def test_a_load_must_be_steady_and_last(monkeypatch, seconds, batches, is_enough):
    now = 0.0
    monkeypatch.setattr(load, "time", SimpleNamespace(monotonic=lambda: now))
    measured = load.Load(seconds)
    for gap, timed in batches:
        now += gap
        measured.work_ended()
        if timed:
            measured.computed("products", 10, timed)
    assert measured.is_enough == is_enough
