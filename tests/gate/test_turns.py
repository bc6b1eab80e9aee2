"""Which slowdowns are confirmed by turns, on made-up times."""

import asyncio
import itertools
import random

import pytest

from jaxcomm.core.costs import Cost
from jaxcomm.core.report import Report, Result
from jaxcomm.reports.costs import paired
from jaxcomm.verification.turns import slowdowns


def report(step, compiling=1.0):
    cost = Cost(step_seconds=(step,), compile_seconds=compiling)
    return Report(results=(Result("verify.step", "pass", costs=(cost,)),))


def confirmed(old, new, allow=()):
    """Each side is an iterator of reports. Returns the causes, and the order of the runs."""
    order = []

    def side(name, reports):
        async def measure():
            order.append(name)
            return next(reports)

        return measure

    first = paired(next(old), next(new))
    found, _ = asyncio.run(slowdowns(first, side("o", old), side("n", new), allow))
    return [each.cause for each in found], "".join(order)


@pytest.mark.parametrize(
    ("new", "causes"),
    [(report(0.112), ["slower-step"]), (report(0.108), []), (report(0.1, 2.1), ["slower-compile"])],
)
def test_a_slowdown_must_hold_in_every_turn(new, causes):
    found, order = confirmed(itertools.repeat(report(0.1)), itertools.repeat(new))
    assert (found, order) == (causes, "onnoonno" if causes else "on")


def test_nothing_runs_again_if_nothing_is_suspect_or_all_is_allowed():
    old = itertools.repeat(report(0.1))
    assert confirmed(old, old) == ([], "")
    assert confirmed(old, itertools.repeat(report(0.5)), ["slower-step"]) == ([], "")


def test_equal_sides_on_a_noisy_machine_are_seldom_accused():
    draws = random.Random(0)
    noisy = (report(0.1 * draws.uniform(1, 3)) for _ in itertools.count())
    assert sum(bool(confirmed(noisy, noisy)[0]) for _ in range(500)) <= 3
