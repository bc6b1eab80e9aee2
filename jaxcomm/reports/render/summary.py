"""A report in one line, for a scheduler's drain reason."""

import os
import shlex

from jaxcomm.core import causes
from jaxcomm.core.report import Finding, Report
from jaxcomm.core.text import assignment, clip, name_parts, printable, some
from jaxcomm.core.verdict import is_unknown

WIDTH = 80
_LONGEST_SUMMARY = 200


def render(report: Report) -> str:
    words = report.summary if report.decision else diagnosis(report) or report.summary
    if words == report.summary and report.machine.platform.virtual:
        words = f"no GPU tested; {words}"
    elif (report.command, report.verdict) == ("inventory", "warn") and not report.gpus:
        words = words if words == report.summary else f"no GPU examined; {words}"
    if report.verdict == "pass" and any(each.known.from_the_cache for each in report.results):
        words += "; cached programs"
    line = printable(f"jaxcomm {report.verdict.upper()}: {words}").replace("\t", " ")
    return clip(line.encode("ascii", "backslashreplace").decode(), WIDTH) + "\n"


def diagnosis(report: Report) -> str:
    """Returns the cause, culprit and cure of the finding that decides the verdict, if any."""
    candidates = [
        found for found in report.findings if found.severity != "info" and not found.allowed
    ]
    if not candidates or report.verdict == "pass":
        return ""
    if report.verdict == "error":
        found = min(candidates, key=lambda each: not is_unknown(each))
    else:
        found = min(candidates, key=_weakness)
    parts = name_parts([*((device,) for device in found.devices), *found.links])
    culprit, cure = some(found.nodes, 2) or parts, _cure(found)
    if culprit or cure:
        return f"{found.cause} on {culprit}{cure}" if culprit else f"{found.cause}{cure}"
    return f"{found.cause}: {clip(found.summary, _LONGEST_SUMMARY)}"


def _weakness(found: Finding) -> tuple[bool, ...]:
    return found.severity != "fail", causes.of(found.cause).no_verdict, not found.checks


def _cure(found: Finding) -> str:
    if not (found.cure and found.cure.verified):
        return ""
    changes = [assignment(name, value) for name, value in found.cure.env.items()]
    changes += [f"unset {shlex.quote(name)}" for name in found.cure.unset]
    if found.cure.change and found.operation:
        changes.append(
            f"edit {found.operation.name} {os.path.basename(found.operation.source)}".strip()
        )
    return "".join(f"; cure: {change}" for change in changes)
