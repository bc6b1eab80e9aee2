"""Confirms that a program is slower, by running both sides again in turns, without judging them."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from jaxcomm.core.costs import CostChange
from jaxcomm.core.report import Finding, Report
from jaxcomm.core.verdict import is_allowed
from jaxcomm.reports import costs
from jaxcomm.reports.costs import COMPILING, STEP, Slowness

# Of sides that are equally fast, one loses every turn to every turn of the other once in 70 times.
_TURNS = 4
_DOUBT = 2.0  # the first times were taken between judgements, so half the growth is worth a look

Measure = Callable[[], Awaitable[Report | None]]
_Suspects = dict[tuple[Slowness, str, str], list[CostChange]]


async def slowdowns(
    first: Sequence[CostChange], old: Measure, new: Measure, allow: Sequence[str]
) -> tuple[list[Finding], list[CostChange]]:
    """Returns warnings, and the figures with the better times that were measured for them."""
    suspects: _Suspects = {
        (slowness, each.id, each.new.program): []
        for each in first
        for slowness in (STEP, COMPILING)
        if slowness.has_grown(slowness.seconds(each.old), slowness.seconds(each.new), _DOUBT)
        and not is_allowed(costs.of_slowness(slowness, [each]), allow)
    }
    figures = {(each.id, each.new.program): each for each in first}
    for turn in range(_TURNS):
        if not suspects:
            break
        order = -1 if turn % 2 else 1
        before, after = [await side() for side in (old, new)[::order]][::order]
        now = (
            {(x.id, x.new.program): x for x in costs.paired(before, after)}
            if before and after
            else {}
        )
        figures |= {key: _better(figures[key], now[key]) for key in now if key in figures}
        suspects = {key: [*seen, now[key[1:]]] for key, seen in suspects.items() if key[1:] in now}
        suspects = {key: seen for key, seen in suspects.items() if _loses_all(key[0], seen)}
    found = {key[:2]: costs.of_slowness(key[0], seen) for key, seen in suspects.items()}
    return list(found.values()), list(figures.values())


def _loses_all(slowness: Slowness, turns: Sequence[CostChange]) -> bool:
    slowest_old = max(slowness.seconds(each.old) for each in turns)
    return slowness.has_grown(slowest_old, min(slowness.seconds(each.new) for each in turns))


def _better(known: CostChange, now: CostChange) -> CostChange:
    old, new = (
        replace(
            a,
            step_seconds=tuple(sorted(a.step_seconds + b.step_seconds)),
            compile_seconds=min(a.compile_seconds, b.compile_seconds),
        )
        for a, b in ((known.old, now.old), (known.new, now.new))
    )
    return CostChange(known.id, old, new)
