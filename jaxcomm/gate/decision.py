"""Decides from the results of both sides whether to upgrade, apply a workaround, or pin."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jaxcomm.core import catalog, causes, conclusion
from jaxcomm.core.causes import DOES_NOT_RUN, finding
from jaxcomm.core.conclusion import Invocation
from jaxcomm.core.report import (
    ChangeKind,
    Changes,
    Decision,
    Finding,
    Report,
    Result,
    Status,
)
from jaxcomm.core.text import assignment, count, some
from jaxcomm.core.verdict import is_allowed, is_ours, is_unknown, is_wrong, settle, with_allowances
from jaxcomm.reports.compare import why_not_compared

_UNCOMPARED: ChangeKind = "values not compared"
_COMPARED: tuple[ChangeKind, ...] = (
    "identical",
    "changed within rounding",
    "changed beyond rounding",
    "fixed",
    "newly wrong",
    "wrong in both",
)
_BROKEN_ON_THE_NEW_SIDE = "Stay on the old side until your code runs on the new one."


@dataclass(frozen=True)
class Evidence:
    """The reports that the gate collected before it ended."""

    subject: str = "your code"  # empty if there is none, so that the sweep decides
    old: Report | None = None  # of the user's code
    new: Report | None = None
    workload: Report | None = None  # those two, compared
    sweep: Report | None = None  # compared likewise
    more: tuple[Finding, ...] = ()  # about the user's code, beyond what the comparison shows
    obstacles: tuple[Finding, ...] = ()  # why it ended early
    gaps: tuple[str, ...] = ()


def decide(invocation: Invocation, seen: Evidence, rerun: str, seconds: float) -> Report:
    last = seen.new or seen.old or Report()
    own = [_weighed(found, last) for found in (*_of_the_workload(seen), *seen.more)]
    generated = list(_of_the_sweep(seen.sweep)) if seen.sweep else []
    regressions = [f for f in (own if seen.subject else generated) if _regresses(f, invocation)]
    newly_wrong = {c for found in generated if _regresses(found, invocation) for c in found.checks}
    if seen.subject:
        generated = [_as_advice(found) for found in generated if found.severity == "fail"]
    unproved = [] if regressions else list(_not_compared(seen))
    findings = [
        replace(found, rerun=None if found.severity == "info" else rerun)
        for found in (*own, *unproved, *seen.obstacles, *generated)
    ]
    compared = [report for report in (seen.workload, seen.sweep) if report]
    results = {r.id: r for r in _results_of_the_sweep(seen)}
    results |= {r.id: r for r in (seen.workload.results if seen.workload else ())}
    for id_ in (check for found in regressions for check in found.checks):
        results[id_] = replace(results.get(id_) or Result(id_, "fail"), status="fail")
    gaps = [gap for report in compared or [last] for gap in report.not_tested]
    changes = [report.changes for report in compared if report.changes]
    report = conclusion.build(
        invocation,
        last.machine,
        results.values(),
        sorted(findings, key=lambda found: ("fail", "warn", "info").index(found.severity)),
        dict.fromkeys([*gaps, *_gaps_in_values(seen), *seen.gaps]),
        seconds,
        changes=_joined(changes) if changes else None,
    )
    return _decided(with_allowances(report), seen, regressions, len(newly_wrong))


def broken_only_in(new: Report, old: Report) -> Iterator[Finding]:
    """Yields the failures to run that the old side does not share."""
    before = {check for each in old.findings if each.cause in DOES_NOT_RUN for check in each.checks}
    for found in new.findings:
        if found.cause in DOES_NOT_RUN and is_unknown(found) and before.isdisjoint(found.checks):
            yield _on_the_new_side(found)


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
    as_before = seen.workload.changed("wrong in both")
    for each in found:
        if each.checks and as_before.issuperset(each.checks) and each in unrun:
            continue
        if each in unrun:
            yield _on_the_new_side(each)
        elif each.cause != "check-vanished" or not (
            catalog.COMMAND in explained or explained.issuperset(each.checks)
        ):
            yield each
    for each in seen.new.findings:
        if is_wrong(each) and each.checks and as_before.issuperset(each.checks):
            yield replace(each, severity="warn", summary=f"on both sides: {each.summary}")


def _on_the_new_side(found: Finding) -> Finding:
    summary = f"on the new side, {found.summary.removeprefix('new: ')}"
    advice = _BROKEN_ON_THE_NEW_SIDE if found.cause in DOES_NOT_RUN else found.advice
    return replace(found, summary=summary, advice=advice)


def _weighed(found: Finding, side: Report) -> Finding:
    """Fails what a comparison only warns of. The speed of virtual devices is not that of a job."""
    is_slow = found.cause == "slower-step" and not side.machine.platform.virtual
    fails = is_slow or found.cause in ("values-changed", "memory-grew")
    return replace(found, severity="fail") if fails and not found.allowed else found


def _not_compared(seen: Evidence) -> Iterator[Finding]:
    """Names the user's programs whose values may have changed unseen."""
    if not (seen.workload and seen.workload.changes and seen.old and seen.new):
        return
    if ids := sorted(seen.workload.changed(_UNCOMPARED)):
        summary = f"the values of {some(ids)} were not all compared"
        why = tuple(why_not_compared(seen.workload.changes))
        found = finding("not-comparable", summary, evidence=why, checks=tuple(ids))
        advice = "Fewer --steps leave rounding less room to grow. To decide without those values, "
        yield replace(found, advice=f"{advice}give --allow not-comparable.")
    if ids := _only_new(seen):
        summary = f"{some(ids)} ran only on the new side, so the values were not compared"
        found = finding("not-comparable", summary, checks=tuple(ids))
        yield replace(found, advice="If that is meant, give --allow not-comparable.")
    before, after = ({r.id: r for r in side.results} for side in (seen.old, seen.new))
    not_finite = {c for f in seen.new.findings if f.cause == "non-finite" for c in f.checks}
    wrong = sorted(filter(catalog.is_program, seen.workload.changed("wrong in both")))
    if ids := [i for i in wrong if i in not_finite or not _is_wrong_alike(before[i], after[i])]:
        summary = f"{some(ids)} went wrong on both sides, so the values were not compared"
        found = finding("not-comparable", summary, checks=tuple(ids))
        yield replace(found, advice="Mend that on the old side first; jaxcomm verify tells how.")


def _only_new(seen: Evidence) -> list[str]:
    new = seen.workload.changed("new") if seen.workload else ()
    return [r.id for r in (seen.new.results if seen.new else ()) if r.id in new and r.values]


def _is_wrong_alike(old: Result, new: Result) -> bool:
    """No call after a wrong one is compared, so only a lone call can be shown to be the same."""
    return bool(old.digest) and old.digest == new.digest and new.known.calls <= 1


def _gaps_in_values(seen: Evidence) -> Iterator[str]:
    calls = {result.id: result.known.calls for result in (seen.old.results if seen.old else ())}
    for result in seen.new.results if seen.workload and seen.new else ():
        kept, now = len({leaf.step for leaf in result.values}), result.known.calls
        if result.id == catalog.OUTSIDE_JIT:
            yield "Whether values change in operations outside jit, unless a program takes them."
        elif result.status != "fail" and 0 < kept < max(now, before := calls.get(result.id, now)):
            made = f"its {now:,} calls" + f", which were {before:,}" * (before != now)
            yield f"{result.id}: its values after {kept} of {made}; --steps N compares N."


def _as_advice(found: Finding) -> Finding:
    summary = f"in generated programs only: {found.summary.removeprefix('new: ')}"
    advice = "This does not decide. It matters if you come to write such a program."
    briefly = replace(found, evidence=found.evidence[:2], advice=advice, allow_with=None)
    return replace(briefly, severity="info", summary=summary)


def _results_of_the_sweep(seen: Evidence) -> Iterator[Result]:
    """Beside the user's code, no generated program decides."""
    softer: dict[Status, Status] = {"fail": "warn", "error": "skip"} if seen.subject else {}
    for result in seen.sweep.results if seen.sweep else ():
        yield replace(result, status=softer.get(result.status, result.status))


def _of_the_sweep(compared: Report) -> Iterator[Finding]:
    """Yields the sweep's findings. A changed default counts only if it affects the user's code."""
    for found in compared.findings:
        if found.cause != "values-changed" or found.allowed:
            yield found
        else:
            yield replace(found, severity="info" if found.cure else "fail")


def _decided(report: Report, seen: Evidence, regressions: Sequence[Finding], swept: int) -> Report:
    """Settles the verdict, and says what to do. `swept` generated programs have regressed."""
    generated = f"{count(swept, 'generated program')} regressed"
    wrong = "" if not regressions else _what_happened(regressions[0]) if seen.subject else generated
    decider = seen.workload if seen.subject else seen.sweep
    troubles = [found.summary for found in report.findings if is_unknown(found)]
    troubles += [decider.summary] if decider and decider.verdict == "error" else []
    only_compiled = [r.id for r in (seen.new.results if seen.new else ()) if r.was_only_compiled]
    if decider and not (only_compiled or _has_values(seen) or decider.changed(_UNCOMPARED)):
        troubles.append(f"no value of {seen.subject or 'a generated program'} was compared")
    proved = _of_a_pass(report, seen) + f"; as advice, {generated}" * bool(swept and seen.subject)
    report = settle(report, wrong, "".join(troubles[:1]), proved, ["error"] if troubles else [])
    old, new = ((r.versions.get("jax") if r else None) for r in (seen.old, seen.new))
    decision: Decision = "pin"
    action = f"pin jax=={old}" if old and old != new else "pin the old versions"
    if report.verdict == "error":
        return report
    if not report.exit_code and only_compiled:
        summary = f"no regression, but no advice to upgrade: {some(only_compiled)} did not run"
        return replace(report, summary=summary)
    if not report.exit_code:
        decision, action = "upgrade", f"upgrade to jax=={new}" if old != new else "upgrade"
    elif seen.subject and regressions and all(f.cure and f.cure.verified for f in regressions):
        cures = some(dict.fromkeys(map(_setting, regressions)), 2)
        decision, action = "workaround", f"apply a workaround ({cures}), or {action}"
    return replace(report, decision=decision, summary=f"{action}: {report.summary}")


def _has_values(seen: Evidence) -> bool:
    """Operations outside jit keep no values."""
    decider = seen.workload if seen.subject else seen.sweep
    compared = decider.changed(*_COMPARED) - {catalog.OUTSIDE_JIT} if decider else ()
    return any(map(catalog.is_program, compared))


def _of_a_pass(report: Report, seen: Evidence) -> str:
    fixed = sorted(seen.workload.changed("fixed")) if seen.workload else []
    warnings = sum(f.severity == "warn" and not f.allowed for f in report.findings)
    allowed = sum(found.allowed for found in report.findings)
    words = [f"with {count(warnings, 'warning')}"] * bool(warnings)
    words += [f"with {count(allowed, 'finding')} allowed"] * bool(allowed)
    if fixed:
        return ", ".join([f"it mends {some(fixed)}, which the old side gets wrong", *words])
    if words or not seen.subject:
        return ", ".join(["no regression", *words])
    return f"nothing is newly wrong, and no value of {seen.subject} changed beyond rounding"


def _what_happened(found: Finding) -> str:
    if found.cause == "values-changed":
        return f"{found.checks[0]} changed beyond rounding" if found.evidence else found.summary
    is_told = found.cause in ("check-vanished", "memory-grew", "slower-step", "out-of-memory")
    if is_told or causes.of(found.cause).no_verdict or not found.checks:
        return found.summary.removeprefix("new: ")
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
    return replace(changes[0], results=tuple(results.values()))
