"""The one function that gives every verdict, and the findings that the user has allowed.

Each result is proved, wrong or unknown. Anything wrong fails the run. Otherwise anything unknown
leaves it without a verdict, and so does a run in which nothing was proved.
"""

import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from jaxcomm.core import catalog, causes
from jaxcomm.core.errors import UsageError
from jaxcomm.core.report import Finding, Report, Result, Verdict
from jaxcomm.core.text import count


def settle(
    report: Report,
    wrong: str = "",
    unknown: str = "",
    proved: str = "",
    parts: Collection[Verdict] = (),
    needs_evidence: bool = True,
) -> Report:
    """Gives a report the verdict that follows from its results and findings.

    `wrong`, `unknown` and `proved` replace the usual summary of each outcome. The verdict is no
    better than any of `parts`, which are those of the reports that this one was made from.
    """
    report = with_allowances(report)
    results, findings = _counted(report), [f for f in report.findings if not f.allowed]
    tally = Counter(result.status for result in results)
    noun = "case" if report.command in ("verify", "sweep") else "check"
    of_all = f"of {count(len(results), noun)}"
    warnings = sum(found.severity == "warn" for found in findings)
    verdict: Verdict
    if tally["fail"] or "fail" in parts or any(map(is_wrong, findings)):
        skipped = f", {tally['skip']} skipped" * bool(tally["skip"])
        verdict, summary = "fail", wrong or f"{tally['fail']} {of_all} failed{skipped}"
    elif tally["error"] or "error" in parts or any(map(is_unknown, findings)):
        verdict = "error"
        summary = unknown or f"only {tally['pass'] + tally['warn']} {of_all} gave a verdict"
    elif needs_evidence and not _has_evidence(report):
        verdict = "error"
        summary = "nothing was compared with a reference" if tally["warn"] else "nothing was tested"
    else:
        verdict = "warn" if warnings or "warn" in parts else "pass"
        summary = proved or _of_a_pass(report, noun, warnings)
    if verdict == "warn" and report.strict:
        rule = "an acceptance" if report.command == "accept" else "--strict"
        verdict, summary = "fail", f"{summary}; {rule} forbids warnings"
    return replace(report, verdict=verdict, summary=summary)


def is_wrong(found: Finding) -> bool:
    """Tells whether the finding fails a run."""
    return found.severity == "fail" and not causes.of(found.cause).no_verdict


def is_unknown(found: Finding) -> bool:
    """Tells whether the finding leaves a run without a verdict."""
    counts = found.severity == "fail" or found.cause == "interrupted"
    return counts and causes.of(found.cause).no_verdict


def is_ours(found: Finding) -> bool:
    """Tells whether the finding is a failure or a limit of jaxcomm, and so no regression."""
    return found.severity == "fail" and causes.of(found.cause).ours


def has_reference(result: Result) -> bool:
    """Tells whether it was compared with a reference. Replicas that agree may all be wrong."""
    return any(method != "replicas" for method in result.comparisons)


def is_unproved(result: Result) -> bool:
    """Tells whether only --allow keeps a program's result from being an error."""
    return result.status == "warn" and catalog.is_program(result.id) and not has_reference(result)


def require_allowance(text: str) -> None:
    """Raises UsageError unless the text has the form CAUSE[:NAME[:AXIS]]."""
    if not causes.of(cause := text.partition(":")[0]).advice:
        raise UsageError(f"{cause!r} is not a cause; findings give theirs in square brackets")


def is_allowed(found: Finding, allowances: Sequence[str]) -> bool:
    """Tells whether the allowances cover the finding, for every check that it broke."""

    def covers(allowance: str, check: str) -> bool:
        cause, name, axis = (*allowance.split(":", 2), "", "")[:3]
        names = (check, check.removeprefix("verify."))
        is_named = not name or any(each == name or fnmatchcase(each, name) for each in names)
        return cause == found.cause and is_named and axis in ("", found.axis)

    return all(any(covers(each, check) for each in allowances) for check in found.checks or ("",))


def with_allowances(report: Report, more: Sequence[str] = ()) -> Report:
    """Marks allowed findings. A result that failed only because of them becomes a warning."""
    allow = tuple(dict.fromkeys((*report.allow, *more)))
    findings = tuple(_marked(found, allow) for found in report.findings)
    excused = {check for found in findings if found.allowed for check in found.checks}
    excused -= {c for found in findings if found.severity == "fail" for c in found.checks}
    results = tuple(
        replace(r, status="warn") if r.id in excused and r.status in ("fail", "error") else r
        for r in report.results
    )
    return replace(report, allow=allow, findings=findings, results=results)


def _marked(found: Finding, allowances: Sequence[str]) -> Finding:
    if found.severity == "info" or found.allowed:
        return found
    if is_allowed(found, allowances):
        return replace(found, allowed=True, severity="warn", allow_with=None)
    if not causes.of(found.cause).may_be_meant:
        return found
    name = found.checks[0].removeprefix("verify.") if len(found.checks) == 1 else ""
    narrowest = f"{found.cause}:{name}:{found.axis or ''}".rstrip(":")
    return replace(found, allow_with=f"--allow {shlex.quote(narrowest)}")


def _counted(report: Report) -> list[Result]:
    """Returns the results that count: none in a bisection; of failures, only regressions."""
    failed = {result.id for result in report.results if result.status == "fail"}
    excused = failed & report.changed("wrong in both", "new")
    return [] if report.command == "bisect" else [r for r in report.results if r.id not in excused]


def _has_evidence(report: Report) -> bool:
    """Tells whether anything was proved. Host rules are not enough if programs were selected."""
    programs = [result for result in report.results if catalog.is_program(result.id)]
    if not programs and report.command in ("check", "inventory"):
        return any(result.status != "skip" for result in report.results)
    compared = report.changed("wrong in both", "identical", "changed within rounding")
    ran = (result for result in programs if result.status != "skip")
    return any(r.status == "pass" or has_reference(r) or r.id in compared for r in ran)


def _of_a_pass(report: Report, noun: str, warnings: int) -> str:
    allowed = [found for found in report.findings if found.allowed]
    excused = {check for found in allowed for check in found.checks}
    tally = Counter(r.status for r in report.results if r.id not in excused)
    passed = tally["pass"] + tally["warn"]
    words = [f"{count(passed, noun)} passed" if passed else "nothing else failed"]
    words += [f"{tally['skip']} skipped"] if tally["skip"] else []
    if tries := [result.tries for result in report.results if result.tries]:
        words.append(f"each {count(min(tries), 'time')} or more")
    words += [f"with {count(warnings, 'warning')}"] if warnings else []
    words += [f"with {count(len(allowed), 'finding')} allowed"] if allowed else []
    return ", ".join(words)
