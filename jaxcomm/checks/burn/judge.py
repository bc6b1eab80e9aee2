"""Pure functions that turn the tallies and breakdowns of a burn into results and findings."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from jaxcomm.checks.burn.events import Remeasured, Tally
from jaxcomm.core import causes
from jaxcomm.core.catalog import BURN_HEALTH, BURN_MEMORY, BURN_PRODUCTS, BURN_SPEED, BURN_TRAFFIC
from jaxcomm.core.causes import finding
from jaxcomm.core.events import Breakdown, Facts, Note, NotTested, Trial
from jaxcomm.core.naming import name_card
from jaxcomm.core.node import Machine
from jaxcomm.core.report import Finding, Result, Severity
from jaxcomm.core.speed import shares_of_usual
from jaxcomm.core.task import Devices, Task
from jaxcomm.core.text import name_devices, some
from jaxcomm.diagnosis import evidence
from jaxcomm.diagnosis.blame import blame
from jaxcomm.diagnosis.observations import Observation, failures_in
from jaxcomm.node import other_jobs

_LINES_SHOWN = 12
_LASTING_SECONDS = 60
_FOR_A_STRAGGLER = (
    "Every synchronous job will wait for it. Compare its clocks, power limit and temperature with "
    "the others' (nvidia-smi -q -d CLOCK,POWER,PERFORMANCE), and see that no other job used it."
)
_WHERE_UNDECIDED = (
    "Run jaxcomm check --level full, and this burn with another release of JAX. If that is right, "
    "the software is at fault."
)


def judge(
    checks: Sequence[str],
    trials: Sequence[Trial],
    machine: Machine,
    rerun_command: Callable[[str, int], str],
) -> tuple[list[Result], list[Finding], list[str]]:
    """Returns the results, findings and untested parts. burn.health has its own module."""
    findings = [
        replace(found, rerun=rerun_command(found.checks[0], trial.task.seed))
        for trial in trials
        for found in (
            *_of_wrong_results(trial, machine),
            *_of_stragglers(trial, machine),
            *_of_breakdown(trial, machine),
        )
    ]
    results = [_result(check, trials, findings) for check in checks if check != BURN_HEALTH]
    gaps = [gap.text for trial in trials for gap in trial.events_of(NotTested)]
    if alone := [t.task.devices[0] for t in trials if len(t.task.devices) == 1 and trials[1:]]:
        gaps.append(f"The speed and the links of {name_devices(alone)}: no other is of that model.")
    if BURN_SPEED in checks:
        gaps.append("Whether all devices are slow alike: compare their speeds with the data sheet.")
    return results, [*findings, *other_jobs.findings_of(trials, machine)], gaps


def with_experiments(found: Sequence[Finding], experiments: Sequence[Finding]) -> list[Finding]:
    """Replaces findings that have only suspects by those of experiments that named a culprit."""
    named = [each for each in experiments if each.devices or each.links]
    vague = [each for each in found if each.suspects and named]
    checks = tuple(dict.fromkeys(check for each in vague for check in each.checks))
    lines = tuple(line for each in vague for line in each.evidence)
    return [
        *(each for each in found if each not in vague),
        *(replace(each, checks=checks, evidence=(*lines, *each.evidence)) for each in named),
    ]


def _tallies(trial: Trial) -> list[Tally]:
    return list({(t.check, t.work, t.device): t for t in trial.events_of(Tally)}.values())


def _of_wrong_results(trial: Trial, machine: Machine) -> Iterator[Finding]:
    by_work: dict[tuple[str, str], list[Tally]] = defaultdict(list)
    for tally in _tallies(trial):
        by_work[tally.check, tally.work].append(tally)
    own: dict[int, list[Tally]] = defaultdict(list)
    shared: list[Tally] = []
    for tallies in by_work.values():
        accused = _accused(tallies)
        for tally in (tally for tally in tallies if tally.wrong):
            (own[tally.device] if (tally.device,) in accused else shared).append(tally)
    for device, wrong in own.items():
        works = some(dict.fromkeys(tally.work for tally in wrong), 8)
        summary = f"{_name(device, machine)} gives wrong values under load, in {works}"
        # One bad card also corrupts the collectives that it takes part in.
        yield _wrong(summary, [*wrong, *shared], devices=(device,))
    if shared and not own:
        devices = trial.task.devices
        summary = (
            f"{shared[0].check} gives wrong values ({some(dict.fromkeys(t.work for t in shared))})"
        )
        summary += f"; the evidence cannot decide between the software and {name_devices(devices)}"
        yield replace(_wrong(summary, shared, suspects=devices), advice=_WHERE_UNDECIDED)


def _accused(tallies: Sequence[Tally]) -> list[Devices]:
    """Finds the culprits of one kind of work. A wrong collective involves every device."""
    seen = []
    for each in tallies:
        devices = tuple(t.device for t in tallies if t is each or each.check == BURN_TRAFFIC)
        task, cause = Task(each.check, (devices,)), "wrong-result" if each.wrong else None
        seen.append(Observation(task, devices, cause, mostly_right=2 * each.wrong < each.runs))
    return [part for found in blame(seen, len(tallies), rotated=False) for part in found.culprits]


def _wrong(summary: str, tallies: Sequence[Tally], **parts: Any) -> Finding:
    lines = [
        f"{each.check} ({each.work}) on device {each.device}: {each.wrong:,} of {each.runs:,} runs "
        f"wrong, {_when(each)}: {each.detail}"
        for each in tallies[:_LINES_SHOWN]
    ]
    checks = tuple(dict.fromkeys(each.check for each in tallies))
    return finding("wrong-result", summary, evidence=tuple(lines), checks=checks, **parts)


def _when(tally: Tally) -> str:
    if tally.first == tally.last:
        return f"at {tally.first:g} s"
    return f"from {tally.first:g} s to {tally.last:g} s"


def _of_stragglers(trial: Trial, machine: Machine) -> Iterator[Finding]:
    for again in trial.events_of(Remeasured):
        is_confirmed = again.share < machine.platform.straggler_share
        # A power or cooling limit may apply only while all cards are busy.
        is_lasting = trial.task.seconds >= _LASTING_SECONDS and machine.platform.has_cards
        timed = (t for t in _tallies(trial) if (t.check, t.work) == (BURN_PRODUCTS, again.work))
        speeds = {tally.device: tally.speed for tally in timed}
        share = shares_of_usual(speeds)[again.device]
        summary = f"{_name(again.device, machine)} computes at {share:.0%} of the others' speed"
        lines = (
            f"{again.work} products under load: {speeds[again.device] / 1e12:.3g} TFLOP/s",
            f"measured again, by itself: {again.share:.0%} of the speed of device {again.other}",
        )
        severity: Severity = "fail" if is_confirmed else "warn" if is_lasting else "info"
        summary += "" if is_confirmed else " under load, but not by itself"
        found = finding("slow", summary, severity, devices=(again.device,), checks=(BURN_SPEED,))
        yield replace(found, evidence=lines, advice=_FOR_A_STRAGGLER)


def _of_breakdown(trial: Trial, machine: Machine) -> Iterator[Finding]:
    for failure in failures_in(trial):
        broke, cause = failure.evidence, failure.cause or ""
        if not isinstance(broke, Breakdown) or cause in ("interrupted", "gpu-busy"):
            continue
        symptom, devices = causes.of(cause).symptom or "could not run", failure.devices
        lines = (evidence.headline(broke), *evidence.details(broke))
        found = finding(cause, f"the burn {symptom}", evidence=lines, checks=(trial.task.check,))
        if len(devices) == 1 and trial.task.devices[1:]:
            summary = f"{_name(devices[0], machine)} {symptom} under load, and the others do not"
            yield replace(found, summary=summary, devices=devices)
        else:
            yield replace(found, suspects=devices)


def _result(check: str, trials: Sequence[Trial], findings: Sequence[Finding]) -> Result:
    source = BURN_PRODUCTS if check == BURN_SPEED else check
    by_trial = [[t for t in _tallies(trial) if t.check == source] for trial in trials]
    tallies = [tally for own in by_trial for tally in own]
    breakdowns = [broke for trial in trials for broke in trial.breakdowns]
    result = Result(
        check,
        "pass",
        seconds=round(max(trial.seconds for trial in trials), 3),
        devices=tuple(sorted({tally.device for tally in tallies})),
        comparisons={"exact": sum(t.runs for t in tallies)} if tallies and source == check else {},
        facts=_facts(check, trials, tallies),
    )
    warned = [f for f in findings if check in f.checks and f.severity == "warn"]
    if own := [f for f in findings if check in f.checks and f.severity == "fail"]:
        found = min(own, key=lambda each: causes.of(each.cause).no_verdict)
        result = replace(result, detail=found.summary, breakdowns=tuple(breakdowns))
        return replace(result, status=causes.of(found.cause).status)
    if breakdowns:
        return replace(result, status="error", detail=evidence.headline(breakdowns[0]))
    if warned:
        return replace(result, status="warn", detail=warned[0].summary)
    if check in (BURN_SPEED, BURN_TRAFFIC) and all(len(t.task.devices) == 1 for t in trials):
        return replace(result, status="skip", detail="needs 2 devices of one model")
    return result if tallies else replace(result, status="error", detail="it compared nothing")


def _facts(check: str, trials: Sequence[Trial], tallies: Sequence[Tally]) -> dict[str, Any]:
    by_work: dict[str, list[Tally]] = defaultdict(list)
    for tally in tallies:
        by_work[tally.work].append(tally)
    noted = [fact for trial in trials for fact in trial.events_of(Note)]
    if check == BURN_SPEED:
        speeds = {w: {str(t.device): round(t.speed, 0) for t in own} for w, own in by_work.items()}
        shares = [fact.value for fact in noted if fact.key == "share of time in checked work"]
        busy = {"share of time in checked work": statistics.mean(shares)} if shares else {}
        return Facts(speeds=speeds).saved() | busy
    facts: dict[str, Any] = {
        figure: {work: sum(getattr(t, figure) for t in own) for work, own in by_work.items()}
        for figure in ("runs", "wrong")
    }
    if key := {BURN_MEMORY: "bytes tested", BURN_PRODUCTS: "sides"}.get(check):
        by_device = (fact.value for fact in noted if fact.key == key)
        facts[key] = {device: value for each in by_device for device, value in each.items()}
    return facts


def _name(device: int, machine: Machine) -> str:
    return (
        name_card(machine.node.gpus[device]) if machine.platform.has_cards else f"device {device}"
    )
