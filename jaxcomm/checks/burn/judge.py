"""Pure functions that turn the tallies and breakdowns of a burn into results and findings."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from jaxcomm.checks.burn.events import Crawling, Remeasured, Steadiness, Tally
from jaxcomm.core import causes, orders
from jaxcomm.core.catalog import (
    BURN_HEALTH,
    BURN_KERNELS,
    BURN_MEMORY,
    BURN_PIPELINE,
    BURN_PRODUCTS,
    BURN_SPEED,
    BURN_STEPS,
    BURN_TRAFFIC,
)
from jaxcomm.core.causes import finding
from jaxcomm.core.events import Breakdown, Facts, Note, NotTested, Trial
from jaxcomm.core.naming import name_card
from jaxcomm.core.node import Machine
from jaxcomm.core.report import Finding, Result, Severity
from jaxcomm.core.speed import shares_of_usual
from jaxcomm.core.task import Task
from jaxcomm.core.text import count, name_devices, some
from jaxcomm.core.verdict import is_wrong
from jaxcomm.diagnosis import evidence
from jaxcomm.diagnosis.blame import blame
from jaxcomm.diagnosis.observations import Observation, failures_in
from jaxcomm.node import other_jobs

_LINES_SHOWN = 12
_LASTING_SECONDS = 60
_DEPEND_ON_THE_DATA = (BURN_KERNELS, BURN_STEPS)  # software may be wrong on a rare operand
_OF_THE_FLOOR = ("bfloat16", "float16", "float32")  # the first that a card has counts
_FOR_A_STRAGGLER = (
    "Every synchronous job will wait for it. Compare its clocks, power limit and temperature with "
    "the others' (nvidia-smi -q -d CLOCK,POWER,PERFORMANCE), and see that no other job used it."
)
_FOR_PAUSES = (
    "A card that errs only when hot could have passed. Stop other work on the host and on these "
    "cards, see that the host does not swap, and burn again."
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
    min_tflops: str | None = None,
) -> tuple[list[Result], list[Finding], list[str]]:
    """Returns the results, findings and untested parts. burn.health has its own module."""
    found = list(_of_wrong_results(trials, machine))
    for trial in trials:
        found += [*_of_stragglers(trial, machine), *_of_breakdown(trial, machine)]
    found += map(_starved, filter(_was_starved, trials))
    if min_tflops and not any(trial.breakdowns for trial in trials):
        found += _below_the_floor([t for t in trials if not _was_starved(t)], machine, min_tflops)
    findings = [replace(f, rerun=rerun_command(f.checks[0], trials[0].task.seed)) for f in found]
    results = [
        _result(check, trials, findings, bool(min_tflops))
        for check in checks
        if check != BURN_HEALTH
    ]
    gaps = [gap.text for trial in trials for gap in trial.events_of(NotTested)]
    gaps += [gap for trial in trials for gap in _gaps_in_the_load(trial)]
    if alone := [t.task.devices[0] for t in trials if len(t.task.devices) == 1 and trials[1:]]:
        gaps.append(f"The speed and the links of {name_devices(alone)}: no other is of that model.")
    if BURN_SPEED in checks and not min_tflops:
        gaps.append("Whether all devices are slow alike: give --min-tflops.")
    return results, [*findings, *other_jobs.findings_of(trials, machine)], gaps


def with_experiments(found: Sequence[Finding], experiments: Sequence[Finding]) -> list[Finding]:
    """Replaces a finding that has only suspects by those of experiments that name one of them."""
    kept, named = list(found), []
    for each in experiments:
        if each.cause != "nccl-bug" and not (each.devices or each.links):
            continue
        ends = {*each.devices, *(end for pair in each.links for end in pair)}
        vague = [f for f in found if f.suspects and ends <= {*f.suspects} and is_wrong(each)]
        checks = tuple(dict.fromkeys(check for f in vague for check in f.checks)) or each.checks
        lines = (*(line for f in vague for line in f.evidence), *each.evidence)
        named.append(replace(each, checks=checks, evidence=lines))
        kept = [f for f in kept if f not in vague]
    return [*kept, *named]


def _tallies(trial: Trial) -> list[Tally]:
    return list({(t.check, t.work, t.device, t.joint): t for t in trial.events_of(Tally)}.values())


def _of_wrong_results(trials: Sequence[Trial], machine: Machine) -> Iterator[Finding]:
    by_work: dict[object, list[Tally]] = defaultdict(list)
    for tally in (tally for trial in trials for tally in _tallies(trial) if not tally.joint):
        card = machine.devices[tally.device]
        # Models of one capability run the same machine code, but each draws its own operands.
        alike = card.model if tally.check in _DEPEND_ON_THE_DATA else card.capability
        by_work[tally.check, tally.work, alike].append(tally)
    accused = {device for tallies in by_work.values() for device in _accused(tallies)}
    for trial in trials:
        wrong, devices = [tally for tally in _tallies(trial) if tally.wrong], trial.task.devices
        culprits = [device for device in devices if device in accused]
        joint = [tally for tally in wrong if tally.joint] if culprits else []
        for device in culprits:
            own = [tally for tally in wrong if tally.device == device and not tally.joint]
            works = some(dict.fromkeys(tally.work for tally in own), 8)
            summary = f"{_name(device, machine)} gives wrong values under load, in {works}"
            found = _wrong(summary, own, devices=(device,))
            # One bad card also spoils the work that it shares with others.
            yield replace(found, checks=tuple(dict.fromkeys(t.check for t in (*own, *joint))))
        if rest := [tally for tally in wrong if tally.device not in accused and tally not in joint]:
            works = some(dict.fromkeys(tally.work for tally in rest))
            summary = f"{rest[0].check} gives wrong values ({works}); the evidence cannot decide "
            summary += f"between the software and {name_devices(devices)}"
            yield replace(_wrong(summary, rest, suspects=devices), advice=_WHERE_UNDECIDED)


def _accused(tallies: Sequence[Tally]) -> list[int]:
    """Finds the culprits of one kind of work. A compiler's bug would show in most runs."""
    seen = [
        Observation(
            Task(each.check, ((each.device,),)),
            (each.device,),
            "wrong-result" if each.wrong else None,
            physical=each.physical
            or (each.check not in _DEPEND_ON_THE_DATA and 2 * each.wrong < each.runs),
        )
        for each in tallies
    ]
    return [part[0] for found in blame(seen, len(seen), rotated=False) for part in found.culprits]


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
    def slow(device: int, how: str, severity: Severity, *lines: str) -> Finding:
        found = finding("slow", f"{_name(device, machine)} {how}", severity, devices=(device,))
        return replace(found, checks=(BURN_SPEED,), evidence=lines, advice=_FOR_A_STRAGGLER)

    for each in trial.events_of(Crawling):
        how = (
            f"needs {each.seconds * 1e3:,.0f} ms for an empty kernel, and was left out of the burn"
        )
        yield slow(each.device, how, "fail")
    for again in trial.events_of(Remeasured):
        speeds = _speeds([trial])[again.work]
        how = f"computes at {shares_of_usual(speeds)[again.device]:.0%} of the others' speed"
        lines = (
            f"{again.work} products under load: {speeds[again.device] / 1e12:.3g} TFLOP/s",
            f"measured again, by itself: {again.share:.0%} of the speed of device {again.other}",
        )
        if again.share < machine.platform.straggler_share:
            yield slow(again.device, how, "fail", *lines)
        # A power or cooling limit may apply only while all cards are busy.
        elif trial.task.seconds >= _LASTING_SECONDS and machine.platform.has_cards:
            yield slow(again.device, f"{how} under load, but not by itself", "warn", *lines)


def _was_starved(trial: Trial) -> bool:
    return not all(each.is_enough for each in trial.events_of(Steadiness))


def _starved(trial: Trial) -> Finding:
    summary = f"the host did not keep {name_devices(trial.task.devices)} steadily at work"
    return replace(finding("not-measured", summary, checks=(BURN_PRODUCTS,)), advice=_FOR_PAUSES)


def _gaps_in_the_load(trial: Trial) -> Iterator[str]:
    whose = name_devices(trial.task.devices)
    for each in trial.events_of(Steadiness):
        if each.pauses:
            yield f"{each.paused:.0f} s of load on {whose}: it paused {count(each.pauses, 'time')}."
        if each.went_on and each.is_enough:
            yield f"Other work than products on {whose} when hot: the load was unsteady until then."


def _speeds(trials: Sequence[Trial]) -> dict[str, dict[int, float]]:
    """Returns the FLOP/s of the products, by number type and device."""
    speeds: dict[str, dict[int, float]] = defaultdict(dict)
    for tally in (tally for trial in trials for tally in _tallies(trial) if tally.speed):
        speeds[tally.work][tally.device] = tally.speed
    return speeds


def _below_the_floor(trials: Sequence[Trial], machine: Machine, floors: str) -> Iterator[Finding]:
    speeds, slow, lines, without = _speeds(trials), [], [], []
    for device in sorted({device for own in speeds.values() for device in own}):
        work = next(each for each in _OF_THE_FLOOR if device in speeds[each])
        tflops, model = speeds[work][device] / 1e12, machine.devices[device].model
        if (floor := orders.floor_for(model, floors)) is None:
            without.append(model)
        elif tflops < floor:
            slow.append(device)
            lines.append(
                f"{_name(device, machine)}: {tflops:.3g} TFLOP/s in {work}, against {floor:g}"
            )
    if without:
        summary = f"--min-tflops has no floor for {some(dict.fromkeys(without))}"
        advice = "Give one number for all cards, or one for each model: H100=600,A10=90."
        yield replace(finding("not-measured", summary, checks=(BURN_SPEED,)), advice=advice)
    if slow:
        summary = f"{name_devices(slow)} did not reach --min-tflops {floors}"
        found = finding("slow", summary, devices=tuple(slow), checks=(BURN_SPEED,))
        yield replace(found, evidence=tuple(lines[:_LINES_SHOWN]), advice=_FOR_A_STRAGGLER)


def _of_breakdown(trial: Trial, machine: Machine) -> Iterator[Finding]:
    for failure in failures_in(trial):
        broke, cause = failure.evidence, failure.cause or ""
        if not isinstance(broke, Breakdown) or cause in ("interrupted", "gpu-busy"):
            continue
        symptom, devices = causes.of(cause).symptom or "could not run", failure.devices
        lines = (evidence.headline(broke), *evidence.details(broke))
        found = finding(cause, f"the burn {symptom}", evidence=lines, checks=(trial.task.check,))
        if broke.cause == "gpu-lost":
            cards = " and ".join(_name(device, machine) for device in devices)
            yield replace(found, summary=f"{cards} left the bus under load", devices=devices)
        elif len(devices) == 1 and trial.task.devices[1:]:
            summary = f"{_name(devices[0], machine)} {symptom} under load, and the others do not"
            yield replace(found, summary=summary, devices=devices)
        else:
            yield replace(found, suspects=devices)


def _result(
    check: str, trials: Sequence[Trial], findings: Sequence[Finding], has_floor: bool
) -> Result:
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
    is_relative = check in (BURN_TRAFFIC, BURN_PIPELINE) or (check == BURN_SPEED and not has_floor)
    if is_relative and all(len(t.task.devices) == 1 for t in trials):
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
