"""The symptom of the bad release, and whether another release shows it too."""

import re
from dataclasses import dataclass, replace

from jaxcomm.core import causes
from jaxcomm.core.errors import UsageError
from jaxcomm.core.report import Finding, Report, Result
from jaxcomm.core.verdict import is_unproved
from jaxcomm.reports import compare, costs

_UNEXPECTED = "unexpected-result"
_CHANGES = ("values-changed", "memory-grew")
SLOWER = ("slower-step", "slower-compile")
_EXCEPTION = re.compile(r"\b(\w*(?:Error|Exception))(?:: .*|$)")


@dataclass(frozen=True)
class Symptom:
    """How the bad release fails. With `good`, its values or costs differ from that report's."""

    cause: str
    check: str = ""
    good: Report | None = None
    exception: str = ""  # the name of its type, for code that does not run

    @classmethod
    def of(cls, report: Report) -> "Symptom | None":
        """Returns the first failure that a report shows by itself."""
        found = next(iter([*failures(report), *_failures_to_run(report)]), None)
        return cls(found.cause, found.checks[0], None, _exception(found)[0]) if found else None

    def in_(self, report: Report) -> Finding | None:
        if self.good:
            found = [each for each in changes(self.good, report) if each.cause == self.cause]
            return next(iter(found), None)
        found = [f for f in (*failures(report), *_failures_to_run(report)) if f.cause == self.cause]
        same = (f for f in found if self.check in f.checks and _exception(f)[0] == self.exception)
        return next(same, None)

    def result_of(self, version: str, report: Report, found: Finding | None) -> Result:
        """Judges a release. It is skipped unless it is right or shows this symptom, as `found`."""
        concerned = (each for each in report.results if each.id == self.check)
        result = replace(next(concerned, report.results[0]), id=f"jax.{version}")
        if found:
            detail = (
                result.detail if not self.good and found.cause not in causes.DOES_NOT_RUN else ""
            )
            return replace(result, status="fail", detail=detail or _in_words(found))
        obstacle = self._obstacle(report)
        return Result(result.id, "skip", obstacle) if obstacle else replace(result, status="pass")

    def _obstacle(self, report: Report) -> str:
        """Says why a release that does not show the symptom must be skipped, if it must."""
        own = [found for found in report.findings if self.check in found.checks]
        if self.cause in causes.DOES_NOT_RUN:
            stopped = (f for f in report.findings if f.cause == "unsupported-jax")
            others = (f for f in own if f.severity == "fail" and f.cause != "no-program")
            return next(map(_in_words, (*stopped, *others)), "")
        if self.good and self.cause != "values-changed":
            is_measured = any(each.id == self.check for each in costs.paired(self.good, report))
            why = next(map(_in_words, (*own, *report.findings)), f"{self.check} was not measured")
            return "" if is_measured else why
        if unsharded := next((found for found in own if found.cause == "not-sharded"), None):
            return "" if self.good else unsharded.summary
        ran = (r for r in report.results if r.id == self.check and r.status in ("pass", "warn"))
        if not any((self.good and r.values) or not is_unproved(r) for r in ran):
            return next(map(_in_words, (*own, *report.findings)), f"{self.check} did not run")
        since = compare.against_baseline(self.good, report).changes if self.good else None
        if self.good and not since:
            return "its report cannot be compared with the good one"
        change = next((c for c in since.results if c.id == self.check), None) if since else None
        return "; ".join(change.notes_on("not compared")) if change else ""


def _in_words(found: Finding) -> str:
    if found.cause != "command-failed":
        return found.summary
    return ": ".join(filter(None, [found.summary, _exception(found)[1]]))


def _exception(found: Finding) -> tuple[str, str]:
    """Returns the type and the line of the last error that stopped the user's code."""
    lines = (found.summary, *found.evidence) if found.cause in causes.DOES_NOT_RUN else ()
    last = next(filter(None, map(_EXCEPTION.search, reversed(lines))), None)
    return (last[1], last[0]) if last else ("", "".join(lines[1:][-1:]).strip())


def _failures_to_run(report: Report) -> list[Finding]:
    return [
        f
        for f in report.findings
        if f.cause in causes.DOES_NOT_RUN and f.severity == "fail" and f.checks
    ]


def failures(report: Report) -> list[Finding]:
    """Returns the programs' failures, including a difference from `expected` on one device."""
    results = {each.id: each for each in report.results if each.id.startswith("verify.")}
    found = []
    for each in (f for f in report.findings if f.checks and f.checks[0] in results):
        result = results[each.checks[0]]
        if result.known.differs_from_expected:
            found.append(causes.finding(_UNEXPECTED, each.summary, checks=each.checks))
        elif result.status == "fail" and not causes.of(each.cause).no_verdict:
            found.append(each)
    return found


def changes(old: Report, new: Report) -> list[Finding]:
    """Returns the changes of values, and then those of memory, that the user has not allowed."""
    try:
        findings = compare.compare(old, new).findings
    except UsageError:
        return []
    found = (f for cause in _CHANGES for f in findings if f.cause == cause and not f.allowed)
    return [replace(each, severity="fail") for each in found]
