"""The verdict of a run, from its results and findings."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from jaxcomm.core import catalog, causes
from jaxcomm.core.report import Finding, Report, Verdict
from jaxcomm.core.text import count

_SEVERITIES = ("fail", "warn", "info")
ONE_GPU = "No link between GPUs was tested: there is only one."


def with_verdict(report: Report, cancelled: str | None) -> Report:
    found = list(report.findings)
    if cancelled:
        cut_short = tuple(f"{r.id}: {r.detail}" for r in report.results if r.status == "error")
        summary = f"{cancelled} ended the run early"
        found.append(causes.finding("interrupted", summary, "warn", evidence=cut_short))
    report = replace(report, findings=root_cause_first(found))
    verdict, summary = _verdict(report)
    return replace(report, verdict=verdict, summary=summary)


def root_cause_first(found: Iterable[Finding]) -> tuple[Finding, ...]:
    def order(finding: Finding) -> tuple[int, bool, int]:
        undecided = bool(finding.suspects)
        return (_SEVERITIES.index(finding.severity), undecided, causes.rank(finding.cause))

    return tuple(sorted(found, key=order))


def _verdict(report: Report) -> tuple[Verdict, str]:
    tally = Counter(result.status for result in report.results)
    noun = "case" if report.command in ("verify", "sweep") else "check"
    of_all = f"of {count(len(report.results), noun)}"
    with_verdict = [f for f in report.findings if f.cause not in causes.NO_VERDICT]
    if tally["fail"] or any(finding.severity == "fail" for finding in with_verdict):
        return "fail", f"{tally['fail']} {of_all} failed"
    if tally["error"] or len(with_verdict) < len(report.findings):
        return "error", f"only {tally['pass'] + tally['warn']} {of_all} could finish"
    # The host's rules alone are no answer to someone who asked for programs to be run.
    asked = [result for result in report.results if noun == "case" or _is_program(result.id)]
    if all(result.status == "skip" for result in asked or report.results):
        return "error", "nothing was tested"
    passed = f"{count(tally['pass'], noun)} passed"
    passed += f", {tally['skip']} skipped" if tally["skip"] else ""
    if tries := [result.tries for result in report.results if result.tries]:
        passed += f", each {count(min(tries), 'time')} or more"
    if warnings := sum(finding.severity == "warn" for finding in report.findings):
        passed += f", with {count(warnings, 'warning')}"
        return ("fail", f"{passed}, which --strict forbids") if report.strict else ("warn", passed)
    return "pass", passed


def _is_program(check: str) -> bool:
    return check not in catalog.BY_ID or bool(catalog.BY_ID[check].function)
