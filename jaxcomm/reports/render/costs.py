"""What programs cost: each by itself, and on both sides of a comparison, with the loss curves."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from jaxcomm.core.costs import Cost, CostChange, in_bytes, in_seconds
from jaxcomm.core.report import Curve, Report
from jaxcomm.core.text import count

_SHOWN, _MOST_PROGRAMS = 3, 12
_USUAL_SHARE = 0.75  # of a card, that JAX takes by default
HEADS = ("Program", "Memory on a device", "Step", "Compiling")


@dataclass(frozen=True)
class Figure:
    """One figure on both sides, in words and in percent of the larger."""

    text: str = ""
    old: float = 0.0
    new: float = 0.0


@dataclass(frozen=True)
class Plot:
    title: str
    old: str  # points for SVG, in a box of 100 by 100
    new: str
    caption: str


def of_targets(report: Report) -> Iterator[str]:
    """Describes the programs that need the most memory on the target."""
    costs = [(r.id, cost) for r in report.results for cost in r.costs if cost.target]
    for id_, cost in sorted(costs, key=lambda each: -each[1].memory)[:_MOST_PROGRAMS]:
        yield from _of_a_target(id_, cost)
    if more := len(costs[_MOST_PROGRAMS:]):
        yield f"And {count(more, 'smaller program')}, in the JSON report."


def _of_a_target(id_: str, cost: Cost) -> Iterator[str]:
    share = cost.memory / (cost.capacity or 1)
    yield (
        f"{id_} on {cost.devices:,} x {cost.target}: {in_bytes(cost.memory)} of "
        f"{in_bytes(cost.capacity)} ({share:.1%}), compiled in {in_seconds(cost.compile_seconds)}"
    )
    yield f"  {cost.parts}"
    if _USUAL_SHARE < share <= 1:
        yield "  that is more than JAX takes by default: raise XLA_PYTHON_CLIENT_MEM_FRACTION"
    if cost.devices > 1:
        yield f"  {cost.traffic}"
    yield from (f"  involuntary rematerialisation: {x}" for x in cost.rematerialised[:_SHOWN])


def rows(report: Report) -> list[tuple[str, list[Figure]]]:
    """Returns the figures of the programs that need the most memory."""
    changes: Sequence[CostChange] = report.changes.costs if report.changes else ()
    largest = sorted(changes, key=lambda each: -each.new.memory)[:_MOST_PROGRAMS]
    confirmed = {(found.cause, check) for found in report.findings for check in found.checks}
    return [
        (x.id + f" on {x.new.target}" * bool(x.new.target), _figures(x, confirmed)) for x in largest
    ]


def _figures(change: CostChange, confirmed: Container[tuple[str, str]]) -> list[Figure]:
    """A time is one sample, so it gets a percentage and bars only if further turns confirm it."""
    old, new, figures = change.old, change.new, []
    for before, after, unit, cause in (
        (old.memory, new.memory, in_bytes, None),
        (old.step, new.step, in_seconds, "slower-step"),
        (old.compile_seconds, new.compile_seconds, in_seconds, "slower-compile"),
    ):
        text, most = f"{unit(before)} -> {unit(after)}", max(before, after)
        if not (before > 0 and after > 0):
            figures.append(Figure("-"))
        elif cause and (cause, change.id) not in confirmed:
            figures.append(Figure(f"{text} (may be noise)"))
        else:
            text += f" ({after / before - 1:+.0%})"
            figures.append(Figure(text, 100 * before / most, 100 * after / most))
    return figures


def table(report: Report) -> Iterator[str]:
    cells = [[name, *(each.text for each in own)] for name, own in rows(report)]
    widths = [max(map(len, column)) for column in zip(HEADS, *cells, strict=True)]
    for row in [HEADS, *cells] if cells else ():
        yield "  ".join(cell.ljust(n) for cell, n in zip(row, widths, strict=True)).rstrip()


def plots(report: Report) -> list[Plot]:
    return list(map(_plot, report.changes.curves if report.changes else ()))


def _plot(curve: Curve) -> Plot:
    known = [value for value in (*curve.old, *curve.new) if value is not None] or [0.0]
    low, span = min(known), (max(known) - min(known)) or 1.0
    steps = max(len(curve.old), len(curve.new), 2) - 1

    def points(values: Sequence[float | None]) -> str:
        return " ".join(
            f"{100 * step / steps:.1f},{95 - 90 * (value - low) / span:.1f}"
            for step, value in enumerate(values)
            if value is not None
        )

    caption = f"old: {course(curve.old)}; new: {course(curve.new)}"
    return Plot(f"{curve.id}: {curve.leaf}", points(curve.old), points(curve.new), caption)


def course(values: Sequence[float | None]) -> str:
    ends = ["not finite" if x is None else f"{x:.5g}" for x in (*values[:1], *values[-1:])]
    return f"{' to '.join(ends)} in {count(len(values), 'step')}" if ends else "none"
