"""The symptom of the bad release, and whether another release shows it too."""

from dataclasses import dataclass, replace

from jaxcomm.core import causes
from jaxcomm.core.errors import UsageError
from jaxcomm.core.report import Finding, Report, Result
from jaxcomm.core.verdict import is_unproved
from jaxcomm.reports import compare

_UNEXPECTED = "unexpected-result"


@dataclass(frozen=True)
class Symptom:
    """How the bad release fails. If `good` is set, its values differ from those in that report."""

    cause: str
    check: str = ""
    good: Report | None = None

    def in_(self, report: Report) -> Finding | None:
        if self.good:
            return changed_values(self.good, report)
        found = (f for f in failures(report) if f.cause == self.cause and self.check in f.checks)
        return next(found, None)

    def result_of(self, version: str, report: Report) -> Result:
        """Judges a release. It is skipped unless it is right or shows this symptom."""
        concerned = (each for each in report.results if each.id == self.check)
        result = replace(next(concerned, report.results[0]), id=f"jax.{version}")
        if found := self.in_(report):
            return replace(result, status="fail", detail=result.detail or found.summary)
        obstacle = self._obstacle(report)
        return Result(result.id, "skip", obstacle) if obstacle else replace(result, status="pass")

    def _obstacle(self, report: Report) -> str:
        """Says why a release that does not show the symptom must be skipped, if it must."""
        own = [found for found in report.findings if self.check in found.checks]
        if unsharded := next((found for found in own if found.cause == "not-sharded"), None):
            return "" if self.good else unsharded.summary
        ran = (r for r in report.results if r.id == self.check and r.status in ("pass", "warn"))
        if not any((self.good and r.values) or not is_unproved(r) for r in ran):
            return next(map(_in_words, (*own, *report.findings)), f"{self.check} did not run")
        changes = compare.against_baseline(self.good, report).changes if self.good else None
        if self.good and not changes:
            return "its report cannot be compared with the good one"
        change = next((c for c in changes.results if c.id == self.check), None) if changes else None
        return "; ".join(change.notes_on("not compared")) if change else ""


def _in_words(found: Finding) -> str:
    last_error = found.evidence[-1:] if found.cause == "command-failed" else ()
    return ": ".join([found.summary, *map(str.strip, last_error)])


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


def changed_values(old: Report, new: Report) -> Finding | None:
    try:
        findings = compare.compare(old, new).findings
    except UsageError:
        return None
    return next(
        (replace(f, severity="fail") for f in findings if f.cause == "values-changed"), None
    )
