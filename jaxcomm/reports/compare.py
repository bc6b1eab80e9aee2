"""What changed between two reports, and whether that is a regression."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median

from jaxcomm.core import catalog
from jaxcomm.core.causes import finding
from jaxcomm.core.errors import UsageError
from jaxcomm.core.redaction import redacted
from jaxcomm.core.report import (
    Change,
    ChangeKind,
    Changes,
    Finding,
    NoteTopic,
    Report,
    Result,
    Status,
)
from jaxcomm.core.text import clip, count, some
from jaxcomm.core.verdict import is_ours, is_unproved, is_wrong, settle, with_allowances
from jaxcomm.reports import costs
from jaxcomm.reports.curves import curves
from jaxcomm.reports.values import ValueChanges, are_identical, compare_values

_COMMANDS = ("check", "verify", "sweep")
_REGRESSIONS: tuple[ChangeKind, ...] = ("newly wrong", "vanished")
_OF_A_COMPARISON = ("check-vanished", "values-changed", "worse-than-before", "memory-grew")
_RIGHT = ("pass", "warn")
# A change is beyond noise only if it exceeds both the factor and the absolute amount.
_SLOWER, _SLOWER_SECONDS = 2.0, 2.0
_BIGGER, _BIGGER_BYTES = 1.25, 64 << 10
_SHOWN = 8
_NEW, _AS_BEFORE, _NOT_BEFORE = "new: ", "as in the baseline: ", "not in the baseline: "
_KINDS: dict[NoteTopic, ChangeKind] = {
    "other values": "changed beyond rounding",
    "not compared": "values not compared",
}


def require_baseline(old: Report, command: str) -> None:
    if old.command not in _COMMANDS:
        raise _refusal(f"the old one is of {old.command}, and not of {', '.join(_COMMANDS)}")
    if old.command != command:
        raise _refusal(f"the old one is of {old.command}, and the new one of {command}")
    if not any(_ran_a_program(result) for result in old.results):
        raise _refusal("the old one holds no result of a program, so nothing could regress")
    if any(found.cause == "interrupted" for found in old.findings):
        raise _refusal("the old run was interrupted")


def compare(old: Report, new: Report, strict: bool = False, allow: Sequence[str] = ()) -> Report:
    """Makes the report of jaxcomm compare, in which a result fails where it has regressed."""
    new = with_allowances(new, allow)
    changes, values = _changes(old, new)
    compared = {result.id: result.comparisons for result in new.results}
    results = tuple(
        Result(each.id, _status(each), _words(each), comparisons=compared.get(each.id, {}))
        for each in changes.results
    )
    report = replace(new, command="compare", results=results, measurements=(), strict=strict)
    keep = [found for found in new.findings if is_ours(found) or found.allowed]
    return _concluded(report, changes, values, old, new, keep)


def against_baseline(old: Report, new: Report) -> Report:
    """Judges the new report against a baseline. Its results stay, so it can be the next one."""
    try:
        changes, values = _changes(old, new)
    except UsageError as error:
        findings = (finding("not-comparable", str(error)), *new.findings)
        return settle(replace(new, findings=findings), unknown=str(error))
    regressed = {each.id for each in changes.results if each.kind in _REGRESSIONS}
    held = {each.id for each in changes.results if each.old}

    def excused(found: Finding) -> Finding:
        prefix = _AS_BEFORE if held.intersection(found.checks) else _NOT_BEFORE
        return replace(found, severity="info", summary=prefix + found.summary)

    known = [
        excused(found) if is_wrong(found) and found.checks else found
        for found in new.findings
        if is_ours(found) or not regressed.intersection(found.checks)
    ]
    return _concluded(new, changes, values, old, new, known)


def _refusal(reason: str) -> UsageError:
    return UsageError(f"the reports cannot be compared: {reason}")


def _ran_a_program(result: Result) -> bool:
    return not catalog.is_of_the_host(result.id) and (
        bool(result.comparisons or result.costs) or result.status == "fail"
    )


def _changes(old: Report, new: Report) -> tuple[Changes, ValueChanges]:
    require_baseline(old := with_allowances(old, new.allow), new.command)
    if any(found.cause == "interrupted" for found in new.findings):
        raise _refusal("the new run was interrupted")
    # If JAX no longer starts, or has lost a device, that is a regression, not a reason to refuse.
    started = bool(new.devices or not new.exit_code) and not any(
        catalog.is_of_the_host(r.id) and r.status in ("fail", "error") for r in new.results
    )
    for what, before, after in (
        ("level", old.level, new.level),
        ("seed", old.seed, new.seed),
        ("platform", old.platform, new.platform if started else old.platform),
        ("number of devices", len(old.devices), len(new.devices if started else old.devices)),
    ):
        if before != after:
            raise _refusal(f"the {what} differs: {before}, then {after}")
    before_by_id, after_by_id = ({r.id: r for r in each.results} for each in (old, new))
    if catalog.COMMAND in before_by_id | after_by_id:  # one that ends well has no such result
        for by_id in (before_by_id, after_by_id):
            by_id.setdefault(catalog.COMMAND, Result(catalog.COMMAND, "pass"))
    pairs = [(before_by_id.get(i), after_by_id.get(i)) for i in before_by_id | after_by_id]
    both = [(a, b) for a, b in pairs if a and b]
    if any(a.known.program != b.known.program for a, b in both if b.facts and a.facts):
        raise _refusal("their versions of jaxcomm generate different programs")
    # Divide out the median slowdown, so that a slower or busier machine does not flag everything.
    paces = [b.seconds / a.seconds for a, b in both if a.seconds > 0 and b.seconds > 0]
    pace = max(median(paces), 1.0) if len(paces) >= 5 else 1.0
    known = _attributions(f for f in old.findings if f.severity != "warn" or f.allowed)
    failing = _attributions(found for found in new.findings if found.severity == "fail")
    worse = {check for check, *_ in failing - known}
    # A wrong result has kept the values of its earlier calls, or those that differ from `expected`.
    values = compare_values(
        [
            (a, b)
            for a, b in both
            if (a.status in _RIGHT and (b.status in _RIGHT or b.values))
            or (a.status == "fail" and a.values and b.status in _RIGHT and b.values)
        ]
    )
    changes = tuple(_in_context(_change(a, b, pace, worse, values), b, new) for a, b in pairs)
    settings = tuple(_settings(old, new))
    return Changes(changes, settings, tuple(costs.paired(old, new)), curves(both)), values


def _in_context(change: Change, result: Result | None, new: Report) -> Change:
    own = [found for found in new.findings if result is None or change.id in found.checks]
    cannot_write = result is not None and result.known.lacks_api
    may_be_unseen = any(is_ours(found) or found.cause == "unsupported-jax" for found in own)
    # Each release runs other operations of its own outside jit.
    may_be_unseen |= change.id == catalog.OUTSIDE_JIT
    # A baseline may be from a jaxcomm whose quick level had more.
    check = catalog.BY_ID.get(change.id)
    may_be_unseen |= bool(check and not result and (check.level, new.level) == ("full", "quick"))
    if change.kind == "vanished" and (cannot_write or may_be_unseen):
        return replace(change, kind="not run")  # which is jaxcomm's failure, and no regression
    if new.command == "sweep" and change.old is None and catalog.is_program(change.id):
        return replace(change, kind="new")  # every JAX gets some generated programs wrong
    if own and all(found.allowed for found in own):
        notes = (note for note in change.notes if note not in change.notes_on("now warns"))
        return replace(change, notes=tuple(notes))
    return change


def _attributions(findings: Iterable[Finding]) -> set[tuple[str, str, object]]:
    """Returns a (check, cause, culprit) triple for each check that a finding broke."""
    return {
        (check, found.cause, culprit)
        for found in findings
        for check in found.checks
        for culprit in (None, *found.devices, *found.links, *found.nodes)
    }


def _change(
    old: Result | None, new: Result | None, pace: float, worse: set[str], values: ValueChanges
) -> Change:
    either = new or old
    assert either is not None
    before, after = old.status if old else None, new.status if new else None
    notes: list[tuple[NoteTopic, str]] = []
    kind: ChangeKind
    if after == "fail":
        # A baseline that was saved with --allow holds its failures as warnings.
        failed = old and (before == "fail" or old.wrong or old.breakdowns) and before != "error"
        is_as_before = old and failed and either.id not in worse and _no_worse(old, either)
        kind = "wrong in both" if is_as_before else "newly wrong"
    elif after not in _RIGHT:
        lost = before in _RIGHT or (before == "fail" and after != "skip")
        kind = "vanished" if lost or (new is None and before != "skip") else "not run"
    elif is_unproved(either) and not (old and before in _RIGHT and old.values and either.values):
        kind = "not run"
    elif before == "fail":
        kind = "fixed"
    elif before not in _RIGHT:
        kind = "new"
    elif either.was_only_compiled:
        kind = "only compiled"
    else:
        assert old is not None and new is not None
        kind = "identical" if are_identical(old, new) else "changed within rounding"
        notes = [*_of_values(old.id, values), *_notes(old, new, pace)]
        kind = _KINDS.get(notes[0][0], kind) if notes else kind
    texts = tuple(f"{topic}: {text}" for topic, text in notes)
    return Change(either.id, kind, before, after, clip(new.detail) if new else "", texts)


def _no_worse(old: Result, new: Result) -> bool:
    before, after = old.known.wrong_leaves, new.known.wrong_leaves
    return not before or set(after) <= set(before)


def _of_values(id_: str, values: ValueChanges) -> Iterator[tuple[NoteTopic, str]]:
    if id_ in values.changed:
        yield "other values", values.changed[id_]
    elif id_ in values.not_compared:
        yield "not compared", values.not_compared[id_]


def _notes(old: Result, new: Result, pace: float) -> Iterator[tuple[NoteTopic, str]]:
    if (old.status, new.status) == ("pass", "warn"):
        yield "now warns", new.detail
    for name, was in old.known.collectives.items():
        if (now := new.known.collectives.get(name, was)) != was:
            lists = (", ".join(each) or "none" for each in (was, now))
            place = "" if name == "fn" else f"in {name}, "  # verify's name for the whole program
            yield "collectives changed", f"{place}from {' to '.join(lists)}"
    if old.costs and new.costs:  # which tell more
        return
    # Nearly all the time of a command's result is that of jaxcomm's own reruns.
    is_timed = not any(leaf.order for leaf in old.values)
    usual = pace * old.seconds
    if is_timed and new.seconds > max(_SLOWER * usual, usual + _SLOWER_SECONDS):
        yield "slower", f"from {old.seconds:.1f} s to {new.seconds:.1f} s"
    for name, before in old.known.memory.items():
        after = new.known.memory.get(name, before)
        if after * 100 > before * int(_BIGGER * 100) and after > before + _BIGGER_BYTES:
            yield "bigger", f"{name} needs {after:,} bytes of scratch memory, from {before:,}"


def _settings(old: Report, new: Report) -> Iterator[tuple[str, str | None, str | None]]:
    def described(report: Report) -> dict[str, str | None]:
        models = ", ".join(dict.fromkeys(device.model for device in report.devices))
        return {
            **report.versions,
            "host": report.hostname,
            "devices": models,
            "driver": report.driver.version,
            "planted faults": " ".join(report.planted) or None,
            **report.environment,
        }

    before, after = redacted(described(old)), redacted(described(new))
    names = (name for name in before | after if before.get(name) != after.get(name))
    return ((name, before.get(name), after.get(name)) for name in names)


def _costlier(change: Change) -> list[str]:
    return change.notes_on("now warns", "slower", "bigger")


def _status(change: Change) -> Status:
    if change.kind in _REGRESSIONS:
        return "fail"
    if change.new == "error" or (change.kind, change.new) == ("new", "fail"):
        return "error"
    if change.kind in ("wrong in both", *_KINDS.values()) or _costlier(change):
        return "warn"
    return "skip" if change.kind == "not run" else "pass"


def _words(change: Change) -> str:
    return "; ".join(filter(None, [change.kind, change.detail, *change.notes]))


def _concluded(
    report: Report,
    changes: Changes,
    values: ValueChanges,
    old: Report,
    new: Report,
    keep: Sequence[Finding],
) -> Report:
    found = [*_findings(changes, values, new), *keep]
    tally = Counter(change.kind for change in changes.results)
    summary = f"no regression since the report of {old.started[:10] or 'before'}"
    if changed := tally["changed beyond rounding"]:
        summary += f", but the values of {count(changed, 'result')} changed"
    if unknown := tally["values not compared"]:
        summary += f"; the values of {count(unknown, 'result')} were not compared"
    gaps = (*report.not_tested, *why_not_compared(changes))
    report = with_allowances(
        replace(report, findings=tuple(found), changes=changes, not_tested=gaps)
    )
    regressed = report.changed(*_REGRESSIONS)
    regressed -= {check for each in report.findings if each.allowed for check in each.checks}
    broken = [change.id for change in changes.results if _status(change) == "error"]
    why = f"no regression, but {some(broken)} gave no verdict" if broken else ""
    return settle(report, count(len(regressed), "regression") * bool(regressed), why, summary)


def why_not_compared(changes: Changes) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for change in changes.results:
        for note in change.notes_on("not compared"):
            by_reason.setdefault(note.partition(": ")[2], []).append(change.id)
    for why, ids in by_reason.items():
        yield f"The values of {some(ids, 4)} were not compared: {why}."


def _findings(changes: Changes, values: ValueChanges, new: Report) -> Iterator[Finding]:
    def of_kind(kind: ChangeKind) -> dict[str, Change]:
        return {change.id: change for change in changes.results if change.kind == kind}

    wrong, vanished = of_kind("newly wrong"), of_kind("vanished")
    for found in new.findings:
        checks = tuple(id_ for id_ in found.checks if id_ in wrong or id_ in vanished)
        if checks and found.cause not in _OF_A_COMPARISON and not is_ours(found):
            words = found.summary.removeprefix(_NEW)
            words = words.removeprefix(_AS_BEFORE).removeprefix(_NOT_BEFORE)
            severity = "fail" if found.severity == "info" else found.severity
            yield replace(found, summary=_NEW + words, checks=checks, severity=severity)
    if unmatched := tuple(c.id for c in of_kind("new").values() if c.new == "fail"):
        summary = f"the baseline does not hold {some(unmatched)}, which failed"
        yield finding("not-comparable", summary, checks=unmatched)
    if lost := [c.id for c in of_kind("not run").values() if c.old in _RIGHT and c.new == "skip"]:
        summary = f"jaxcomm writes {some(lost)} with functions that the new JAX lacks"
        yield replace(finding("not-comparable", summary, "warn"), advice="Upgrade jaxcomm.")
    explained = {id_ for found in new.findings for id_ in found.checks}
    if rest := [change for id_, change in wrong.items() if id_ not in explained]:
        yield _listing("wrong-result", f"newly wrong: {some(c.id for c in rest)}", rest)
    if vanished:
        summary = f"no longer gives a result: {some(vanished)}"
        yield _listing("check-vanished", summary, list(vanished.values()))
    yield from values.findings
    yield from costs.of_memory(changes.costs)
    if costlier := [change for change in changes.results if _costlier(change)]:
        lines = [f"{change.id}: {note}" for change in costlier for note in _costlier(change)]
        ids = tuple(change.id for change in costlier)
        summary = f"still right, but costlier than before, or with a new warning: {some(ids)}"
        yield finding(
            "worse-than-before", summary, "warn", evidence=tuple(lines[:_SHOWN]), checks=ids
        )


def _listing(cause: str, summary: str, changes: list[Change]) -> Finding:
    lines = [f"{c.id}: {c.detail or 'missing from the new report'}" for c in changes[:_SHOWN]]
    return finding(cause, summary, evidence=tuple(lines), checks=tuple(c.id for c in changes))
