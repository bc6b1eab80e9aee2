"""Builds a run's report, once, when all its results and findings are known."""

import datetime
import os
import socket
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jaxcomm
from jaxcomm.core import catalog, causes
from jaxcomm.core.node import Machine
from jaxcomm.core.redaction import is_secret, redacted
from jaxcomm.core.report import Finding, Report, Result, Verdict
from jaxcomm.core.task import Level
from jaxcomm.core.text import count

_SEVERITIES = ("fail", "warn", "info")
# Only the settings that bear on the result, as reports get attached to public tickets.
_REPORTED_PREFIXES = ("JAX_", "XLA_", "NCCL_", "CUDA_", "NVIDIA_", "TF_CPP_")
_REPORTED_NAMES = ("LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH")


@dataclass(frozen=True)
class Invocation:
    """What was asked for, and where and when."""

    command: str
    strict: bool = False
    level: Level | None = None
    seed: int | None = None
    planted: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    hostname: str = ""
    started: str = ""

    @classmethod
    def now(cls, command: str, strict: bool = False, **asked: Any) -> "Invocation":
        """Of a command that starts on this machine."""
        environment = {
            name: value
            for name, value in sorted(os.environ.items())
            if name.startswith(_REPORTED_PREFIXES) or name in _REPORTED_NAMES
            if not is_secret(name)
        }
        started = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        host = socket.gethostname()
        return cls(
            command, strict, **asked, environment=environment, hostname=host, started=started
        )


def conclude(
    invocation: Invocation,
    machine: Machine,
    results: Sequence[Result],
    findings: Iterable[Finding],
    cancelled: str | None = None,
    **rest: Any,
) -> Report:
    """The report, with the verdict that follows. `cancelled` says what ended the run early."""
    found = list(findings)
    if cancelled:
        cut_short = tuple(f"{r.id}: {r.detail}" for r in results if r.status == "error")
        summary = f"{cancelled} ended the run early"
        found.append(causes.finding("interrupted", summary, "warn", evidence=cut_short))
    verdict, summary = _verdict(invocation, results, found)
    return build(invocation, machine, verdict, summary, results, root_cause_first(found), **rest)


def build(
    invocation: Invocation,
    machine: Machine,
    verdict: Verdict,
    summary: str,
    results: Iterable[Result] = (),
    findings: Iterable[Finding] = (),
    not_tested: Iterable[str] = (),
    seconds: float = 0.0,
    **sections: Any,
) -> Report:
    """For a command that reaches its verdict in its own way. `sections` are other keys."""
    node = machine.node
    report = Report(
        **vars(invocation),
        verdict=verdict,
        summary=summary,
        platform=machine.platform.name,
        devices=machine.devices,
        versions={"jaxcomm": jaxcomm.__version__, **machine.versions},
        gpus=node.gpus,
        driver=node.driver,
        gpu_pairs=node.pairs,
        host=node.host,
        nccl=node.nccl,
        results=tuple(results),
        findings=tuple(findings),
        not_tested=tuple(not_tested),
        seconds=round(seconds, 2),
        **sections,
    )
    return redacted(report)


def root_cause_first(found: Iterable[Finding]) -> tuple[Finding, ...]:
    def order(finding: Finding) -> tuple[int, bool, int]:
        undecided = bool(finding.suspects)
        return (_SEVERITIES.index(finding.severity), undecided, causes.rank(finding.cause))

    return tuple(sorted(found, key=order))


def only_skipped(report: Report) -> bool:
    """Whether it lacks a verdict for no other reason than that no check could run."""
    troubled = any(result.status == "error" for result in report.results)
    return report.verdict == "error" and not troubled and all(map(_has_verdict, report.findings))


def _has_verdict(found: Finding) -> bool:
    return not causes.of(found.cause).no_verdict


def _verdict(
    invocation: Invocation, results: Sequence[Result], findings: Sequence[Finding]
) -> tuple[Verdict, str]:
    tally = Counter(result.status for result in results)
    noun = "case" if invocation.command in ("verify", "sweep") else "check"
    of_all = f"of {count(len(results), noun)}"
    if tally["fail"] or any(f.severity == "fail" and _has_verdict(f) for f in findings):
        return "fail", f"{tally['fail']} {of_all} failed"
    if tally["error"] or not all(map(_has_verdict, findings)):
        return "error", f"only {tally['pass'] + tally['warn']} {of_all} could finish"
    # The host's rules alone are no answer to someone who asked for programs to be run.
    asked = [result for result in results if noun == "case" or is_program(result.id)]
    if all(result.status == "skip" for result in asked or results):
        return "error", "nothing was tested"
    passed = f"{count(tally['pass'], noun)} passed"
    passed += f", {tally['skip']} skipped" if tally["skip"] else ""
    if tries := [result.tries for result in results if result.tries]:
        passed += f", each {count(min(tries), 'time')} or more"
    if warnings := sum(finding.severity == "warn" for finding in findings):
        passed += f", with {count(warnings, 'warning')}"
        if invocation.strict:
            return "fail", f"{passed}, which --strict forbids"
        return "warn", passed
    return "pass", passed


def is_program(check: str) -> bool:
    return check not in catalog.BY_ID or bool(catalog.BY_ID[check].function)
