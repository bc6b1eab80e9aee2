"""Compares what programs cost in two reports: their memory, and whether they may be slower."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from jaxcomm.core.causes import finding
from jaxcomm.core.costs import Arrays, Cost, CostChange, in_bytes, in_seconds
from jaxcomm.core.report import Finding, Report

_MORE_MEMORY = 1.1
# Less growth than this is of the size of a library's workspace, and is no regression.
_LEAST_BYTES, _LEAST_OF_A_CARD = 1 << 20, 1e-3
_SHOWN = 4


@dataclass(frozen=True)
class Slowness:
    """A time that must not grow by both this factor and these seconds."""

    cause: str
    what: str
    seconds: Callable[[Cost], float]
    factor: float
    least: float

    def has_grown(self, old: float, new: float, doubt: float = 1.0) -> bool:
        """With a `doubt` above 1, that part of the growth is enough."""
        allowed = max(old * (self.factor - 1), self.least) / doubt
        return bool(old and new) and new - old > allowed


STEP = Slowness("slower-step", "a step", lambda cost: cost.step, 1.1, 0.001)
COMPILING = Slowness("slower-compile", "compiling it", lambda cost: cost.compile_seconds, 2, 1.0)


def paired(old: Report, new: Report) -> list[CostChange]:
    """Pairs programs by their arguments, or in order where a library has changed those.

    If the largest of a function is still without a twin, it is held against the old largest.
    """
    before, pairs = {result.id: result.costs for result in old.results}, []
    for result in (each for each in new.results if before.get(each.id)):
        by_name = {cost.program: cost for cost in before[result.id]}
        twins = [by_name.get(cost.program) for cost in result.costs]
        if not all(twins) and len(by_name) == len(twins):
            twins = list(by_name.values())
        largest = max(range(len(twins)), key=lambda n: result.costs[n].memory, default=None)
        if largest is not None and not twins[largest]:
            twins[largest] = max(by_name.values(), key=lambda cost: cost.memory)
        both = zip(twins, result.costs, strict=True)
        pairs += [CostChange(result.id, a, b) for a, b in both if a and a.target == b.target]
    return pairs


def of_memory(changes: Iterable[CostChange]) -> Iterator[Finding]:
    """Yields a warning for each function, about the program of it that has grown the most."""
    by_growth = sorted(changes, key=lambda each: each.new.memory - each.old.memory)
    for change in {each.id: each for each in by_growth}.values():
        old, new = change.old, change.new
        least = max(_LEAST_BYTES, _LEAST_OF_A_CARD * new.capacity)
        if old.memory and new.memory > max(_MORE_MEMORY * old.memory, old.memory + least):
            summary = (
                f"{change.id} needs {in_bytes(new.memory)} of each {new.target or 'device'}, "
                f"{new.memory / old.memory - 1:,.0%} more than {in_bytes(old.memory)}"
            )
            buffers = _listed("more buffers", _added(old.buffers, new.buffers))
            lines = (
                f"old: {old.parts}",
                f"new: {new.parts}",
                *(buffers or _listed("among the largest buffers", new.buffers)),
                *_what_is_new(change),
            )
            yield finding("memory-grew", summary, "warn", evidence=lines, checks=(change.id,))


def of_slowness(slowness: Slowness, turns: Sequence[CostChange]) -> Finding:
    old, new = ([slowness.seconds(getattr(x, side)) for x in turns] for side in ("old", "new"))
    times = f"{in_seconds(min(new))}, {min(new) / min(old):.2f} times {in_seconds(min(old))}"
    lines = (
        *(
            f"{side}, by turns: {', '.join(map(in_seconds, own))}"
            for side, own in (("old", old), ("new", new))
        ),
        *_what_is_new(turns[0]),
    )
    summary = f"{turns[0].id}: {slowness.what} takes {times}"
    return finding(slowness.cause, summary, "warn", evidence=lines, checks=(turns[0].id,))


def _what_is_new(change: CostChange) -> list[str]:
    old, new = change.old, change.new
    return [
        *_listed("new collective", _added(old.collectives, new.collectives)),
        *_listed("newly rematerialised", _added(old.rematerialised, new.rematerialised)),
    ]


def _added(old: Sequence[Arrays], new: Sequence[Arrays]) -> list[Arrays]:
    """Returns the arrays of kinds and sizes that have become more, whatever line they have now."""
    growth = Counter[tuple[str, int]]()
    for sign, side in ((-1, old), (1, new)):
        for each in side:
            growth[_like(each)] += sign * each.size
    grown = (each for each in new if growth[_like(each)] > 0)
    return sorted(grown, key=lambda each: -growth[_like(each)])


def _like(arrays: Arrays) -> tuple[str, int]:
    return arrays.kind, arrays.size // max(arrays.number, 1)


def _listed(title: str, arrays: Sequence[Arrays]) -> list[str]:
    return [f"{title}: {each}" for each in arrays[:_SHOWN]]
