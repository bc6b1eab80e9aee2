"""A burn's speeds as a table, and its samples as plots."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from jaxcomm.core.catalog import BURN_SPEED
from jaxcomm.core.events import Sample
from jaxcomm.core.report import Report, Result
from jaxcomm.core.text import count, some
from jaxcomm.reports.render.lines import Line, plain

_TITLES = {
    "speed": ("Speed, against the others of its model", "%", 120.0),
    "temperature": ("Temperature", " °C", 100.0),
}
_MOST_DEVICES, _MOST_ROWS = 16, 64


@dataclass(frozen=True)
class Curve:
    """One device's curve. Each has its own plot, so no colour is needed to tell them apart."""

    device: int
    points: str  # for SVG, in a box of 100 by 100
    lowest: float
    highest: float


@dataclass(frozen=True)
class Plots:
    title: str
    unit: str
    top: float
    seconds: float
    curves: list[Curve]
    more: int


def table(report: Report) -> Iterator[Line]:
    result = next((each for each in report.results if each.id == BURN_SPEED), None)
    speeds = result.known.speeds if result and len(report.devices) <= _MOST_ROWS else None
    if not speeds:
        return
    unit, size = ("GFLOP/s", 1e9) if report.machine.platform.virtual else ("TFLOP/s", 1e12)
    yield []
    yield [(f"{unit:<10}" + "".join(f"{work:>10}" for work in speeds), "bold")]
    for device in range(len(report.devices)):
        own = (each.get(str(device)) for each in speeds.values())
        cells = (f"{x / size:.4g}" if x else "-" for x in own)
        yield plain(f"device {device:<3}" + "".join(f"{cell:>10}" for cell in cells))


def coverage(result: Result) -> str:
    """Describes how much work one check of a burn has verified."""
    runs, tested = (_numbers(result.facts.get(key)) for key in ("runs", "bytes tested"))
    memory = f"; {min(tested.values()) / 2**20:,.0f} MiB or more on each device" if tested else ""
    return f"Checked {count(sum(runs.values()), 'run')}: {some(runs, 8)}{memory}" if runs else ""


def _numbers(fact: object) -> dict[str, int]:
    """Keeps only the integer entries, since a saved report may hold anything here."""
    return {k: n for k, n in fact.items() if isinstance(n, int)} if isinstance(fact, dict) else {}


def plots(report: Report) -> Iterator[Plots]:
    accused = {device for found in report.findings for device in found.devices}
    seconds = max((sample.seconds for sample in report.samples), default=0.0) or 1.0
    for quantity, (title, unit, top) in _TITLES.items():
        by_device: dict[int, list[Sample]] = defaultdict(list)
        for sample in (each for each in report.samples if each.quantity == quantity):
            by_device[sample.device].append(sample)
        shown = sorted(sorted(by_device, key=lambda device: device not in accused)[:_MOST_DEVICES])
        if curves := [_curve(by_device[device], seconds, top) for device in shown]:
            yield Plots(title, unit, top, seconds, curves, len(by_device) - len(shown))


def _curve(samples: list[Sample], seconds: float, top: float) -> Curve:
    values = [sample.value for sample in samples]
    points = (
        f"{100 * each.seconds / seconds:.1f},{100 - 100 * min(each.value / top, 1):.1f}"
        for each in samples
    )
    return Curve(samples[0].device, " ".join(points), min(values), max(values))
