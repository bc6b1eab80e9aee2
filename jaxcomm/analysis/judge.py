"""Completes a report: its findings, its verdict, and what it leaves untested."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from jaxcomm.analysis import findings, mixed, speed
from jaxcomm.analysis.case import Case
from jaxcomm.core import catalog, causes
from jaxcomm.core.report import Finding, Report, Verdict
from jaxcomm.core.spreads import Site
from jaxcomm.core.text import count, some
from jaxcomm.inventory import driver, vetting

_SEVERITIES = ("fail", "warn", "info")
ONE_GPU = "No link between GPUs was tested: there is only one."


def conclude(
    report: Report,
    case: Case,
    halted: str | None,
    allow_mixed: bool,
    rerun_command: Callable[[str, int], str],
) -> Report:
    found = [
        mixed.with_masks(findings.of_charge(charge, case, report, rerun_command), report)
        for charge in case.charges()
        if charge.cause != "interrupted"
    ]
    found += findings.of_slow_links(speed.paces(case.trials, report), report)
    measurements = tuple(measurement for _, measurement in speed.fastest(case.trials))
    report = replace(report, findings=(*report.findings, *found), measurements=measurements)
    report = mixed.conclude(report, case.refusal, allow_mixed)
    report = with_verdict(report, halted)
    return replace(
        report,
        not_tested=(*_not_tested(report), *_pairs_left_out(report, case), *report.not_tested),
    )


def conclude_inventory(
    report: Report, vetted: vetting.Vetting, halted: str | None = None, seconds: float = 0.0
) -> Report:
    results = sorted(vetted.results, key=lambda result: list(catalog.BY_ID).index(result.id))
    gaps = [*vetting.unknowns(report.node), "No program was run: use jaxcomm check."]
    if not report.gpus:
        gaps.insert(0, f"No GPU was {'examined' if driver.gpus_present(report.node) else 'found'}.")
    report = replace(report, results=tuple(results), findings=tuple(vetted.findings))
    return with_verdict(replace(report, not_tested=tuple(gaps), seconds=round(seconds, 2)), halted)


def with_verdict(report: Report, halted: str | None) -> Report:
    found = list(report.findings)
    if halted:
        cut_short = tuple(f"{r.id}: {r.detail}" for r in report.results if r.status == "error")
        summary = f"{halted} ended the run early"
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


def _not_tested(report: Report) -> Iterator[str]:
    ran = any(result.comparisons for result in report.results)
    if any(found.cause == "unsupported-accelerator" for found in report.findings):
        yield "No program was run on the accelerators."
        return
    if report.platform != "gpu":
        yield f"No GPU was tested{': this run used virtual CPU devices' if ran else ''}."
        packages = report.host.packages if report.host else ()
        if any(name.endswith("-plugin") for name in packages) and not report.gpus and ran:
            yield "JAX's CUDA plugin is installed, but no GPU is visible here."
    else:
        yield from vetting.unknowns(report.node)
        if len(report.devices) == 1:
            yield ONE_GPU
    reasons: dict[str, list[str]] = {}
    for result in report.results:
        if result.status == "skip" or (result.status == "warn" and result.comparisons):
            reasons.setdefault(result.detail, []).append(result.id)
    for reason, checks in reasons.items():
        yield f"{some(checks, 3)}: {reason}."
    if report.command == "bandwidth":
        if len(report.devices) == 2:
            yield "Whether the link is slow: there is no other to compare it with."
        return
    level, present = report.level or "quick", {result.id for result in report.results}
    site = Site(tuple(range(len(report.devices))), report.platform or "cpu")
    usual = [c for c in catalog.CHECKS if c.function and c.runs_at(level, report.platform)]
    if left_out := [c for c in usual if c.only_where(site) and c.id not in present]:
        yield f"{count(len(left_out), 'check')} left out by --only or --skip."
    if level == "quick" and ran:
        yield "Half precision, Adam, several steps and most large messages: use --level full."
        if report.platform == "cpu":
            yield "Optimised machine code for most programs: use --level full."


def _pairs_left_out(report: Report, case: Case) -> Iterator[str]:
    tried = {frozenset(t.task.devices) for t in case.trials if t.task.check == "p2p.pairs"}
    pairs = math.comb(len(report.devices), 2)
    if report.level == "quick" and 0 < len(tried) < pairs:
        untried = f"{pairs - len(tried)} of {pairs} pairs of devices"
        yield f"{untried}, between processes: use --level full."
