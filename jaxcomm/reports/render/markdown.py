"""A short report in Markdown, for a comment on a pull request."""

import re
from collections.abc import Iterator

from jaxcomm.core.report import Finding, Report
from jaxcomm.core.text import clip, count, printable
from jaxcomm.reports.render import costs

_MOST_FINDINGS, _MOST_LINES, _MOST_GAPS, _LONGEST = 8, 4, 12, 400
_MARKS = {"pass": "✅", "warn": "⚠️", "fail": "❌", "error": "❔", "info": "💡"}


def render(report: Report) -> str:
    verdict = "NO VERDICT" if report.verdict == "error" else report.verdict.upper()
    settings = report.changes.settings if report.changes else ()
    rows = [
        [name, *(each.text.replace("->", "→") for each in own)] for name, own in costs.rows(report)
    ]
    more = len(report.findings[_MOST_FINDINGS:])
    blocks = [
        [f"### jaxcomm {report.command}: {_MARKS[report.verdict]} {verdict}"],
        [_text(report.summary)],
        [", ".join(_text(f"{name} {old or '-'} → {new or '-'}") for name, old, new in settings)],
        [line for found in report.findings[:_MOST_FINDINGS] for line in _of_a_finding(found)],
        [f"And {count(more, 'more finding')}."] * bool(more),
        [_row(costs.HEADS), "|" + " --- |" * len(costs.HEADS), *map(_row, rows)] * bool(rows),
        [f"- {_text(f'{plot.title}; {plot.caption}')}" for plot in costs.plots(report)[:1]],
        [
            f"{'  ' * line.startswith(' ')}- {_text(line)}"
            for line in (() if rows else costs.of_targets(report))
        ],
        [*_folded("Not tested", report.not_tested)],
        [f"<!-- jaxcomm {report.command} -->"],  # by which a workflow can find its last comment
    ]
    return "\n\n".join("\n".join(block) for block in blocks if any(block)) + "\n"


def _of_a_finding(found: Finding) -> Iterator[str]:
    allowed = "allowed: " * found.allowed
    yield f"- {_MARKS[found.severity]} **{_text(found.cause)}**: {allowed}{_text(found.summary)}"
    advice = () if found.severity == "info" or found.allowed else (found.advice,)
    yield from (f"  - {_text(line)}" for line in (*found.evidence[:_MOST_LINES], *advice) if line)


def _folded(title: str, lines: tuple[str, ...]) -> Iterator[str]:
    if lines:
        yield f"<details><summary>{title} ({len(lines)})</summary>\n"
        yield from (f"- {_text(line)}" for line in lines[:_MOST_GAPS])
        yield "\n</details>"


def _row(cells: list[str] | tuple[str, ...]) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(words: str) -> str:
    """Escapes markup. The comment keeps a decorator's name from notifying whoever has it."""
    line = clip(printable(" ".join(words.split())), _LONGEST)
    line = re.sub(r"[\\`*_\[\]<>|~&#$]|^[-+=]|(?<=\d)[.)](?= )|:(?=//)", r"\\\g<0>", line)
    return line.replace("@", "@<!-- -->")
