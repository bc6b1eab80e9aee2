"""The plan of a mixed box: as lines of text, and as the lanes of a timeline."""

from collections.abc import Iterator
from dataclasses import dataclass

from jaxcomm.core.pipeline_plan import PipelinePlan, TimedPass
from jaxcomm.core.report import Report
from jaxcomm.reports.render.lines import Line, plain


@dataclass(frozen=True)
class Bar:
    work: TimedPass
    start: float  # in percent of the step
    width: float


def unless_in_a_finding(report: Report) -> Iterator[Line]:
    """A mix that was expected has no finding to carry its plan."""
    if report.plan and not any(found.cause == "mixed-gpu-models" for found in report.findings):
        yield []
        yield from map(plain, report.plan.lines())


def lanes(plan: PipelinePlan) -> list[list[Bar]]:
    length = max([plan.seconds, *(work.end for work in plan.timeline)]) or 1.0
    bars = [Bar(w, 100 * w.start / length, 100 * (w.end - w.start) / length) for w in plan.timeline]
    return [[bar for bar in bars if bar.work.stage == n] for n in range(len(plan.stages))]
