"""The figures of the HTML page, as numbers and labels. Each can be read without its colours."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxcomm.core.report import Report, Result, Timeline
from jaxcomm.core.text import name_devices
from jaxcomm.reports.render import bandwidth

_MOST_SIDES = 64
_MOST_TIMELINES = 3
_SHADES = 4


@dataclass(frozen=True)
class Cell:
    text: str = ""
    style: str = "none"


@dataclass(frozen=True)
class HeatMap:
    title: str
    labels: Sequence[str]
    rows: list[list[Cell]]


@dataclass(frozen=True)
class Margin:
    """A check's measured error beside the bound that it was allowed."""

    check: str
    error: float
    bound: float

    @property
    def percent(self) -> float:
        return 100 * self.error / self.bound


@dataclass(frozen=True)
class Span:
    """One phase in a timeline."""

    name: str
    start: float  # in percent of the chart
    width: float
    seconds: float


@dataclass(frozen=True)
class Lane:
    """One worker's row in a timeline."""

    label: str
    spans: list[Span]
    ending: str


def heat_maps(report: Report) -> list[HeatMap]:
    return [*_of_outcomes(report), *_of_speeds(report)]


def _of_outcomes(report: Report) -> Iterator[HeatMap]:
    for result in (result for result in report.results if result.pairs):
        of_nodes = result.id.endswith("nodes")
        labels = [node.name for node in report.nodes] if of_nodes else _numbers(report)
        cells = {"pass": Cell("✓", "pass"), "fail": Cell("✗", "fail")}
        sides = range(len(labels))
        if len(labels) <= _MOST_SIDES:
            rows = [
                [
                    cells.get(
                        result.pairs.get(f"{min(a, b)}-{max(a, b)}", ""), Cell("·" * (a != b))
                    )
                    for b in sides
                ]
                for a in sides
            ]
            path = result.facts.get("transport", "device_put")
            yield HeatMap(f"{result.id}, over {path}", labels, rows)


def _of_speeds(report: Report) -> Iterator[HeatMap]:
    sends = bandwidth.between_ends(report)
    labels = [node.name for node in report.nodes] or _numbers(report)
    for path in dict.fromkeys(each.path for each in sends) if len(labels) <= _MOST_SIDES else ():
        own = [each for each in sends if each.path == path]
        fastest = max(each.algbw for each in own) or 1.0
        cells = {
            each.devices: Cell("✗", "fail")
            if each.wrong
            else Cell(f"{each.algbw:.3g}", f"shade{round(each.algbw / fastest * _SHADES)}")
            for each in own
        }
        sides = range(len(labels))
        rows = [[cells.get((a, b), Cell("·" * (a != b))) for b in sides] for a in sides]
        yield HeatMap(f"GB/s from row to column, over {path}", labels, rows)


def _numbers(report: Report) -> list[str]:
    return [str(position) for position in range(len(report.devices))]


def margins(results: Sequence[Result]) -> list[Margin]:
    """Leaves out a result that failed in another way, whose small error would only mislead."""
    found = [
        Margin(r.id, r.error, r.bound)
        for r in results
        if r.error is not None and r.bound and (r.status != "fail" or r.error > r.bound)
    ]
    return sorted(found, key=lambda margin: margin.percent, reverse=True)


def timelines(results: Sequence[Result]) -> list[tuple[str, list[Lane]]]:
    charts = []
    for result in [result for result in results if result.timelines][:_MOST_TIMELINES]:
        times = [at for timeline in result.timelines for at, _ in timeline.phases] or [0.0]
        first, length = min(times), (max(times) - min(times)) or 1.0
        lanes = [_lane(rank, each, first, length) for rank, each in enumerate(result.timelines)]
        charts.append((f"{result.id}: the last {length:.1f} s", lanes))
    return charts


def _lane(rank: int, timeline: Timeline, first: float, length: float) -> Lane:
    spans = [
        Span(name, 100 * (start - first) / length, 100 * (end - start) / length, end - start)
        for (start, name), (end, _) in zip(timeline.phases, timeline.phases[1:], strict=False)
    ]
    ending = timeline.phases[-1][1] if timeline.phases else "did not start"
    return Lane(f"rank {rank} ({name_devices(timeline.devices)})", spans, ending)
