"""Decides from the results of both sides whether to upgrade, apply a workaround, or pin."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jaxcomm.core import catalog, causes, conclusion
from jaxcomm.core.causes import finding
from jaxcomm.core.conclusion import Invocation
from jaxcomm.core.report import (
    Changes,
    Decision,
    Finding,
    Report,
)
from jaxcomm.core.text import assignment, count, some
from jaxcomm.core.verdict import is_allowed, is_ours, is_unknown, settle, with_allowances

_BROKEN_ON_THE_NEW_SIDE = "Stay on the old side until your code runs on the new one."


@dataclass(frozen=True)
class Evidence:
    """The reports that the gate collected before it ended."""

    subject: str = "your code"
    old: Report | None = None  # of the user's code
    new: Report | None = None
    workload: Report | None = None  # those two, compared
    sweep: Report | None = None  # compared likewise
    obstacles: tuple[Finding, ...] = ()  # why it ended early
    gaps: tuple[str, ...] = ()


def decide(invocation: Invocation, seen: Evidence, rerun: str, seconds: float) -> Report:
    own = list(_of_the_workload(seen))
    generated = list(_of_the_sweep(seen.sweep)) if seen.sweep else []
    findings = [replace(found, rerun=rerun) for found in (*own, *generated, *seen.obstacles)]
    compared = [report for report in (seen.workload, seen.sweep) if report]
    own, generated = ([f for f in each if _regresses(f, invocation)] for each in (own, generated))
    failed = {check for found in (*own, *generated) for check in found.checks}
    # A failure of the host shows in the sweep again.
    results = {
        result.id: replace(result, status="fail") if result.id in failed else result
        for report in compared
        for result in report.results
    }
    last = seen.new or seen.old or Report()
    gaps = [gap for report in compared or [last] for gap in report.not_tested]
    changes = [report.changes for report in compared if report.changes]
    report = conclusion.build(
        invocation,
        last.machine,
        results.values(),
        sorted(findings, key=lambda found: ("fail", "warn", "info").index(found.severity)),
        dict.fromkeys([*gaps, *seen.gaps]),
        seconds,
        changes=_joined(changes) if changes else None,
    )
    return _decided(with_allowances(report), seen, own, generated)


def of_the_old_side(report: Report) -> list[Finding]:
    """Says why the old side cannot serve as a baseline, if it cannot."""
    found = list(filter(is_unknown, report.findings))
    # A program that --allow excuses from a reference is still compared with the other side.
    if not found and report.verdict == "error" and not any(f.allowed for f in report.findings):
        found = [finding("not-comparable", report.summary)]
    return [replace(each, summary=f"on the old side, {each.summary}") for each in found]


def with_outcome_of_cure(compared: Report, again: Report) -> Report:
    """Marks cures as verified, or drops them. `again` compares with the cures applied."""
    harmless = again.changed("newly wrong", "vanished") <= compared.changed(
        "newly wrong", "vanished"
    )
    restored = again.changed("identical", "changed within rounding") if harmless else set()

    def tried(found: Finding) -> Finding:
        if found.cause != "values-changed" or not found.cure:
            return found
        if not restored.issuperset(found.checks):
            lines = (*found.evidence, f"{_setting(found)} did not restore the old values")
            return replace(found, cure=None, evidence=lines, advice=causes.of(found.cause).advice)
        advice = f"{found.advice}\nWith that, the new side gave the old values."
        return replace(found, cure=replace(found.cure, verified=True), advice=advice)

    return replace(compared, findings=tuple(map(tried, compared.findings)))


def _of_the_workload(seen: Evidence) -> Iterator[Finding]:
    if not (seen.workload and seen.new):
        return
    found = seen.workload.findings
    # A program that does not run has vanished, which needs no second finding.
    unrun = list(filter(is_unknown, found))
    explained = {check for each in unrun for check in each.checks}
    for each in found:
        if each in unrun:
            summary = f"on the new side, {each.summary.removeprefix('new: ')}"
            is_theirs = each.cause in ("command-failed", "broken-case")
            advice = _BROKEN_ON_THE_NEW_SIDE if is_theirs else each.advice
            yield replace(each, summary=summary, advice=advice)
        elif each.cause == "values-changed" and not each.allowed:
            yield replace(each, severity="fail")
        elif each.cause != "check-vanished" or not (
            catalog.COMMAND in explained or explained.issuperset(each.checks)
        ):
            yield each
    as_before = seen.workload.changed("wrong in both")
    for each in seen.new.findings:
        if each.severity == "fail" and each.checks and as_before.issuperset(each.checks):
            yield replace(each, severity="warn", summary=f"on both sides: {each.summary}")
    if unknown := sorted(seen.workload.changed("values not compared")):
        summary = f"the values of {some(unknown)} were not all compared"
        found_ = finding("not-comparable", summary, "warn", checks=tuple(unknown))
        yield replace(found_, advice="The report says why, under what was not tested.")


def _of_the_sweep(compared: Report) -> Iterator[Finding]:
    """Yields the sweep's findings. A changed default counts only if it affects the user's code."""
    for found in compared.findings:
        if found.cause != "values-changed" or found.allowed:
            yield found
        else:
            yield replace(found, severity="info" if found.cure else "fail")


def _decided(
    report: Report, seen: Evidence, own: Sequence[Finding], generated: Sequence[Finding]
) -> Report:
    """Settles the verdict, and says what to do. `own` and `generated` are the regressions."""
    regressed = {check for found in generated for check in found.checks}
    wrong = f"{count(len(regressed), 'generated program')} regressed" * bool(regressed)
    if own:
        wrong = _what_happened(own[0]) + f"; {wrong}" * bool(wrong)
    elif wrong:
        wrong = f"your code showed nothing new, but {wrong}"
    # A sweep that passes does not make up for a workload without a verdict.
    unfinished = [r.summary for r in (seen.workload, seen.sweep) if r and r.verdict == "error"]
    troubles = [*(found.summary for found in report.findings if is_unknown(found)), *unfinished]
    proved = f"nothing is newly wrong, and no value of {seen.subject} changed beyond rounding"
    warnings = [f for f in report.findings if f.severity == "warn" and not f.allowed]
    if warnings:
        gaps = "".join(f"; {each.summary}" for each in warnings if each.cause == "not-comparable")
        proved = f"no regression, with {count(len(warnings), 'warning')}{gaps}"
    elif allowed := sum(found.allowed for found in report.findings):
        proved = f"no regression, with {count(allowed, 'finding')} allowed"
    report = settle(report, wrong, "".join(troubles[:1]), proved, ["error"] if troubles else [])
    old, new = ((r.versions.get("jax") if r else None) for r in (seen.old, seen.new))
    decision: Decision = "pin"
    action = f"pin jax=={old}" if old and old != new else "pin the old versions"
    if report.verdict == "error":
        return report
    if not report.exit_code:
        decision, action = "upgrade", f"upgrade to jax=={new}" if old != new else "upgrade"
    elif own and all(found.cure and found.cure.verified for found in own):
        cures = some(dict.fromkeys(map(_setting, own)), 2)
        decision, action = "workaround", f"apply a workaround ({cures}), or {action}"
    return replace(report, decision=decision, summary=f"{action}: {report.summary}")


def _what_happened(found: Finding) -> str:
    if causes.of(found.cause).no_verdict or found.cause == "check-vanished" or not found.checks:
        return found.summary
    if found.cause == "values-changed":
        return f"{found.checks[0]} changed beyond rounding"
    return f"{found.checks[0]} is newly wrong"


def _setting(found: Finding) -> str:
    assert found.cure
    words = [assignment(name, value) for name, value in found.cure.env.items()]
    words += [f"unset {name}" for name in found.cure.unset]
    place = f"edit {found.operation.name}" if found.operation else "an edit"
    return " ".join(words) or place


def _regresses(found: Finding, invocation: Invocation) -> bool:
    """Returns whether a finding is a regression. The user's code failing to run counts as one."""
    return found.severity == "fail" and not (is_ours(found) or is_allowed(found, invocation.allow))


def _joined(changes: Sequence[Changes]) -> Changes:
    results = {change.id: change for each in changes for change in each.results}
    return Changes(tuple(results.values()), changes[0].settings)
