"""The findings of one case: its cause, its culprit and its workaround, from the worker's events."""

import itertools
import linecache
import os
import re
import signal
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxcomm.core import catalog, causes
from jaxcomm.core.causes import finding
from jaxcomm.core.events import Breakdown, Comparison, Operation, Outcome
from jaxcomm.core.node import Machine
from jaxcomm.core.report import Cure, Finding, Severity
from jaxcomm.core.task import Task
from jaxcomm.core.text import assignment, clip, name_devices, some
from jaxcomm.diagnosis import evidence
from jaxcomm.diagnosis.blame import blame
from jaxcomm.diagnosis.observations import Observation, cause_of
from jaxcomm.verification.events import (
    CardTrial,
    CaseProgress,
    CaseStage,
    Caveat,
    Divergence,
    EditKind,
    RaisesAlone,
    Workaround,
)

FAILING_CAVEATS = ("mesh-dependent", "non-finite", "out-of-memory", "does-not-compile")
_LEAVES_SHOWN, _ARGUMENTS_NAMED = 3, 6
_AS_CALLED = CaseProgress("as called")
_ADVICE_FOR_A_HIDDEN_ERROR = (
    "Fix that error. A sharded job would not show it: one device stops, and the others wait for "
    "it. Return a flag from the step, and raise outside it."
)
_ADVICE_FOR_A_PMAP = (
    "No device is at fault. In the pmap, average the gradients before the update: "
    "jax.lax.pmean(gradients, axis_name). If the replicas are meant to differ, use "
    "--mesh-dependent."
)
_HOW_WRONG: dict[CaseStage | None, str] = {
    "op by op": "wrong on the GPU even operation by operation, against the CPU",
    "one device": "wrong when compiled, on one device too, and right operation by operation",
    "expected": "different from `expected`, although the devices run the function as written",
}
_REPLICATE = "x = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec()))"
_BARRIER = "x = jax.lax.optimization_barrier(x)"
_EDITS: dict[EditKind, tuple[str, str]] = {
    "replicate": (
        "replicate the operands and the result of {}: pass each through",
        _REPLICATE,
    ),
    "reshard": (
        "replicate the operands of {}, and give its result its sharding back: pass each through",
        "x = jax.sharding.reshard(x, PartitionSpec())",
    ),
    "barrier": (
        "keep the compiler from combining {} with its neighbours: pass each operand and the result "
        "through",
        _BARRIER,
    ),
    "isolate": (
        "replicate the operands and the result of {}, behind barriers: pass each through",
        f"{_REPLICATE}\n{_BARRIER}\n{_REPLICATE}",
    ),
}
_VERIFIED = "With that the program is right, and without it wrong again."


def stage_of(outcome: Outcome, event: object = None) -> CaseStage | None:
    """Returns the stage in which `event` was emitted, or else the last stage."""
    stage = None
    for each in outcome.events:
        if each is event:
            break
        stage = each.name if isinstance(each, CaseProgress) else stage
    return stage


def is_the_compilers(outcome: Outcome) -> bool:
    """Returns whether the case crashed or failed to compile in a way that an edit may avoid."""
    broke = outcome.breakdown
    may_be_cured = stage_of(outcome) in ("one device", "sharded")
    if not broke or not may_be_cured or outcome.events_of(RaisesAlone):
        return False
    refused = broke.ending == "raised" and broke.phase.kind == "compile"
    return (refused or broke.ending == "crash") and cause_of(broke) in ("crash", "runtime-error")


def of_wrong_values(id_: str, outcome: Outcome, machine: Machine, quoted: bool) -> Finding:
    """Builds the finding for wrong values. `quoted` is false for a generated case's source."""
    wrong = [each for each in outcome.events_of(Comparison) if each.mismatches]
    stage = stage_of(outcome, wrong[0])
    first = [each for each in wrong if stage_of(outcome, each) == stage]
    what = (
        first[0].mismatches[0].leaf + " is"
        if not first[1:]
        else f"{len(first)} leaves of the result are"
    )
    devices = name_devices(m.device for each in wrong for m in each.mismatches)
    summary = f"{id_}: {what} {_HOW_WRONG.get(stage, f'wrong when sharded, on {devices}')}"

    divergence = next(reversed(outcome.events_of(Divergence)), Divergence(None))
    if divergence.is_in_the_arguments:
        names = some((each.what for each in wrong), _ARGUMENTS_NAMED)
        summary = f"{id_}: the copies of {names} differed before the call"
        return finding(
            "unequal-arguments", summary, evidence=(divergence.remark,) * bool(divergence.remark)
        )
    lines = place_lines("first to diverge", divergence.operation, quoted)
    if divergence.unreduced and not divergence.operation:
        lines.append("Its devices hold different values where there should be one.")
    # Once a workaround has located the bug, it does not matter that watching failed to.
    located = any(each.operations for each in outcome.events_of(Workaround))
    lines += (
        [divergence.remark] if divergence.remark and (divergence.operation or not located) else []
    )
    if stage == "float32":
        lines.append("Its own rounding noise hides this; the same program in float32 shows it.")
    for comparison in wrong[:_LEAVES_SHOWN]:
        lines += [evidence.headline(comparison), *(f"  {x}" for x in evidence.details(comparison))]
    if more := wrong[_LEAVES_SHOWN:]:
        lines.append(f"also wrong: {some(each.what for each in more)}")

    operation = divergence.operation
    trials = outcome.events_of(CardTrial)
    blamed = blame([seen for trial in trials for seen in _observed(trial)], len(machine.devices))
    culprits = tuple(part[0] for each in blamed if each.blames_a_card for part in each.culprits)
    if stage == "expected" or divergence.of_pmap:
        for caveat in (x for x in outcome.events_of(Caveat) if x.cause == "mesh-dependent"):
            place = place_lines("in", caveat.operation, quoted)
            lines, operation = [caveat.text, *caveat.lines, *place, *lines], caveat.operation
    if stage == "expected":
        cause = "unexpected-result"
    elif divergence.unreduced:
        cause = "missing-reduction"
    elif (
        divergence.is_in_jax
        or machine.platform.virtual
        or [each.cause for each in blamed] == ["compiler-bug"]
    ):
        cause = "compiler-bug"
    else:
        cause = "wrong-result"
    found = finding(cause, summary, evidence=(*lines, *_of_cards(trials)), operation=operation)
    if culprits:
        owners = [x.owner for x in trials if x.owner and x.comparison.devices[0] in culprits]
        who = name_devices(culprits) + (f" ({some(owners)})" if owners else "")
        summary = f"{id_}: {who} gets it wrong, and others get it right"
        # The report's own numbers are those of one process.
        return replace(found, summary=summary, devices=() if owners else culprits)
    if divergence.of_pmap:
        summary = (
            f"{id_}: the replicas of {wrong[0].what} drift apart, so each trains its own model"
        )
        return replace(found, summary=summary, advice=_ADVICE_FOR_A_PMAP)
    return _advised(found)


def _observed(trial: CardTrial) -> Iterator[Observation]:
    """Converts an experiment into observations of the equivalent checks, as `blame` needs."""
    devices = trial.comparison.devices
    cause = "wrong-result" if trial.comparison.mismatches else None
    if trial.kind != "transfers":
        check = catalog.TRAINING_PROBE if trial.kind == "alone" else "shard.data"
        yield Observation(Task(check, (devices,)), devices, cause, trial.comparison)
    elif not cause:  # each card has stored data, and has sent it to each other one
        yield from (Observation(Task(catalog.DEVICE_PROBE, ((n,),)), (n,)) for n in devices)
        for check, pair in itertools.product(catalog.LINK_PROBES, itertools.pairwise(devices)):
            yield Observation(Task(check, (pair,)), pair)


def _of_cards(trials: Sequence[CardTrial]) -> Iterator[str]:
    for how, is_wrong in (("right", False), ("wrong", True)):
        done = [each for each in trials if bool(each.comparison.mismatches) == is_wrong]
        if alone := [each.comparison.devices[0] for each in done if each.kind == "alone"]:
            yield f"by itself it is {how} on {name_devices(alone)}"
        for each in done:
            if each.kind == "transfers":
                yield f"plain transfers between them are {how}"
            elif each.kind == "rotated":
                where = name_devices(wrong.device for wrong in each.comparison.mismatches)
                yield f"with the devices rotated, it is {how}" + f" on {where}" * is_wrong


def of_breakdown(
    id_: str, breakdown: Breakdown, outcome: Outcome, alone_too: bool = False
) -> Finding:
    cause, headline, stage = cause_of(breakdown), evidence.headline(breakdown), stage_of(outcome)
    lines = tuple(evidence.details(breakdown))
    generic, alone = cause in ("crash", "runtime-error"), outcome.events_of(RaisesAlone)
    if cause == "interrupted":
        summary = headline
    elif breakdown.cause == "internal-error" or (stage == "variants" and cause == "internal-error"):
        summary, lines = f"jaxcomm itself failed {headline}", evidence.own_frames(breakdown.stack)
    elif generic and _ended_from_elsewhere(breakdown) and outcome.events[:1] == (_AS_CALLED,):
        cause, summary = "command-failed", headline
    elif stage == "target":
        cause, summary = "does-not-compile" if generic else cause, headline
    elif stage == "as called":
        summary = (
            f"the compiler aborted: {headline}" if _aborts_the_compiler(breakdown) else headline
        )
    elif stage == "sharded" and alone:
        summary = f"it raises on one device ({alone[0].error}), but sharded, {headline}"
    elif stage == "sharded" and alone_too:
        cause = "compiler-bug"
        summary = f"it works operation by operation, but compiled, on one device too, {headline}"
    elif stage == "sharded":
        summary = f"it works operation by operation, but sharded, {headline}"
    elif stage == "one device" and (generic or cause == "hang"):
        cause = "compiler-bug" if generic else cause
        summary = f"it works operation by operation, but {headline}"
    elif causes.of(cause).dead_card or (stage == "op by op" and breakdown.ending == "crash"):
        summary = headline
    elif stage == "judging":
        cause, summary = "internal-error", f"jaxcomm itself failed {headline}"
    else:
        cause, summary = breakdown.cause or "broken-case", headline
        if breakdown.ending == "raised":
            summary = clip(breakdown.detail.strip().partition("\n")[0], 400)
            lines = tuple(_users_frames(breakdown.stack))
    found = _advised(finding(cause, f"{id_}: {summary}", evidence=lines))
    if stage == "sharded" and alone and not causes.of(cause).no_verdict:
        return replace(found, advice=_ADVICE_FOR_A_HIDDEN_ERROR)
    is_of_xla = is_the_compilers(outcome) or (
        stage == "as called" and _aborts_the_compiler(breakdown)
    )
    if is_of_xla and breakdown.phase.kind == "compile":
        return replace(found, advice=causes.of("compiler-bug").advice_for_a_case)
    return found


def of_caveat(id_: str, caveat: Caveat, quoted: bool) -> Finding:
    lines = (*caveat.lines, *place_lines("in", caveat.operation, quoted))
    summary = f"{id_}: {caveat.text}"
    is_grave = causes.of(caveat.cause).no_verdict or caveat.cause in FAILING_CAVEATS
    severity: Severity = "fail" if is_grave else "warn"
    found = finding(caveat.cause, summary, severity, evidence=lines, operation=caveat.operation)
    return _advised(replace(found, axis=caveat.axis))


def place_lines(role: str, operation: Operation | None, quoted: bool) -> list[str]:
    if operation is None:
        return []
    if not (quoted and operation.file and operation.line):
        return [f"{role}: {operation.name}"]
    code = clip(linecache.getline(operation.file, operation.line).strip())
    return [f"{role}: {operation.name}, at {operation.source}", *([f"  {code}"] if code else [])]


def _advised(found: Finding) -> Finding:
    return replace(found, advice=causes.of(found.cause).advice_for_a_case or found.advice)


def _aborts_the_compiler(breakdown: Breakdown) -> bool:
    is_fatal = (
        breakdown.status in (-signal.SIGABRT, -signal.SIGSEGV) and cause_of(breakdown) == "crash"
    )
    return is_fatal and breakdown.phase.kind == "compile"


def _ended_from_elsewhere(breakdown: Breakdown) -> bool:
    """Another thread or process of the command may end the process that is being examined."""
    return breakdown.ending == "killed" or (breakdown.status is not None and breakdown.status >= 0)


def _users_frames(stack: str) -> list[str]:
    """Returns the last two frames of the user's own code in a traceback."""
    frames = re.findall(r'^  File "(.*)", line (\d+).*\n {4}(.*)', stack, re.M)
    ours = re.compile(r"-packages/|/jaxcomm/(engine|verification)/|/lib/python3|^<")
    own = [f"{file}:{line}: {clip(code)}" for file, line, code in frames if not ours.search(file)]
    return list(dict.fromkeys(own))[-2:]


def with_workaround(found: Finding, workaround: Workaround, quoted: bool) -> Finding:
    if workaround.flag:
        flags = f"{os.environ.get('XLA_FLAGS', '')} {workaround.flag}".strip()
        cure = Cure({"XLA_FLAGS": flags}, verified=True)
        advice = f"Set this flag. {_VERIFIED}\nexport {assignment('XLA_FLAGS', flags)}"
        return replace(found, cure=cure, advice=f"{advice}\n{found.advice}")
    if not workaround.kind:
        return replace(found, evidence=(*found.evidence, "no workaround was found"))
    words, code = _EDITS[workaround.kind]
    places = (
        f"{o.name} at {o.source}" if quoted and o.source else o.name for o in workaround.operations
    )
    change = f"{words.format(some(places))}\n{code}"
    advice = (
        f"{change[0].upper()}{change[1:]}\n{_VERIFIED} For an operation of a gradient, or inside a "
        f"library, change the call on that line.\n{found.advice}"
    )
    operation, lines = workaround.operations[0], found.evidence
    if operation != found.operation:
        lines = (*place_lines("at fault", operation, quoted), *lines)
    cure = Cure({}, verified=True, change=change)
    return replace(found, operation=operation, cure=cure, advice=advice, evidence=lines)
