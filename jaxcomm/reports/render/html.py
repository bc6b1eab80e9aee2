"""A report as one page, with no script and nothing to fetch."""

import functools
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from jaxcomm.core import catalog
from jaxcomm.core.report import WORST_FIRST, Report
from jaxcomm.core.text import assignment, count, name_devices, printable, some
from jaxcomm.reports.render import burn, charts, costs, lines, node, plan

_MARKS = {"pass": "✓", "warn": "!", "fail": "✗", "error": "?", "skip": "-", "info": "i"}
_MOST_ROWS = 300
_MOST_DEVICE_ROWS = 64


@dataclass(frozen=True)
class _Rows:
    shown: list[Any]
    more: int


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("page")),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(count=count, name_devices=name_devices, some=some, marks=_MARKS)
    environment.globals.update(
        proof=lines.proof, coverage=burn.coverage, particulars=node.particulars
    )
    environment.globals.update(assignment=assignment, quote=shlex.quote)
    return environment.get_template("report.html")


def render(report: Report) -> str:
    results = sorted(report.results, key=lambda result: WORST_FIRST.index(result.status))
    nodes = sorted(report.nodes, key=lambda each: WORST_FIRST.index(each.verdict))
    accused = {device for found in report.findings for device in found.devices}
    changes = report.changes.results if report.changes else ()
    skipped: dict[str, list[str]] = {}
    for result in (each for each in results[:_MOST_ROWS] if each.status == "skip"):
        skipped.setdefault(result.detail, []).append(result.id)
    return _template().render(
        report=report,
        advisory=[
            found
            for found in report.findings
            if report.command == "gate"
            and found.severity == "info"
            and any(map(catalog.is_generated, found.checks))
        ],
        skipped=skipped,
        accused=accused,
        devices=_first(
            sorted(enumerate(report.devices), key=lambda d: d[0] not in accused), _MOST_DEVICE_ROWS
        ),
        cards=_first(
            sorted(enumerate(report.gpus), key=lambda c: c[0] not in accused), _MOST_DEVICE_ROWS
        ),
        nodes=_first(nodes, _MOST_ROWS),
        results=_first(results, _MOST_ROWS),
        changes=_first(
            sorted(
                (c for c in changes if c.kind != "identical" or c.notes),
                key=lambda c: c.kind not in ("newly wrong", "vanished"),
            ),
            _MOST_ROWS,
        ),
        identical=sum(change.kind == "identical" for change in changes),
        speeds="\n".join(map(lines.as_text, burn.table(report))).strip(),
        plots=list(burn.plots(report)),
        lanes_of_the_plan=plan.lanes(report.plan) if report.plan else [],
        cost_heads=costs.HEADS,
        cost_rows=costs.rows(report),
        courses=costs.plots(report),
        compiled="\n".join(costs.of_targets(report)),
        heat_maps=charts.heat_maps(report),
        margins=charts.margins(results[:_MOST_ROWS]),
        timelines=charts.timelines(results),
    )


def _first(rows: list[Any], most: int) -> _Rows:
    return _Rows(rows[:most], max(len(rows) - most, 0))


def _as_text(value: Any) -> Any:
    if type(value) is str:
        return "\n".join(map(printable, value.split("\n")))
    return "" if value is None else value
