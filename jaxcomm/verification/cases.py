"""The result and the findings of one case, from what its worker reported."""

import re
from dataclasses import dataclass, replace

from jaxcomm.core import causes
from jaxcomm.core.causes import finding
from jaxcomm.core.events import CaseProgress, Caveat, Comparison, Divergence
from jaxcomm.core.machine import Machine
from jaxcomm.core.naming import name_card
from jaxcomm.core.platforms import Platform
from jaxcomm.core.report import Finding, Result, Status
from jaxcomm.core.task import Task
from jaxcomm.core.text import clip, count, name_devices, some
from jaxcomm.core.trial import Breakdown, Outcome, Trial
from jaxcomm.diagnosis import evidence, mixed
from jaxcomm.diagnosis.observations import cause_of
from jaxcomm.diagnosis.results import result_of

_LEAVES_SHOWN = 3


@dataclass(frozen=True)
class Judged:
    """The result of one case, with its findings."""

    result: Result
    findings: tuple[Finding, ...] = ()


def judge_case(
    id_: str, outcome: Outcome, seconds: float, machine: Machine, has_file: bool = True
) -> Judged:
    """Without `has_file` the case was generated, and its lines are not quoted."""
    result = result_of(id_, [Trial(Task(id_, ()), (outcome,), seconds)])
    wrong = [each for each in outcome.events_of(Comparison) if each.mismatches]
    if wrong:
        divergence = next(iter(outcome.events_of(Divergence)), None) or _unlocated(outcome)
        quoted = divergence if has_file else replace(divergence, source="", code="")
        found = [_of_wrong_values(id_, wrong, quoted, machine.platform)]
        result = replace(result, facts={**result.facts, "wrong leaves": [c.what for c in wrong]})
        if divergence.operation:
            place = {"operation": divergence.operation, "source": divergence.source}
            result = replace(result, facts={**result.facts, "divergence": place})
    elif outcome.breakdown:
        stage = next(reversed([stage.name for stage in outcome.events_of(CaseProgress)]), None)
        found = [_of_breakdown(id_, outcome.breakdown, stage)]
        status: Status = "error" if causes.of(found[0].cause).no_verdict else "fail"
        result = replace(result, status=status)
        found = [] if found[0].cause == "interrupted" else found
    else:
        caveats = outcome.events_of(Caveat)
        found = [finding(each.cause, f"{id_}: {each.text}", "warn") for each in caveats]
        if caveats and result.status == "pass":
            result = replace(result, status="warn", detail=caveats[0].text)
    found = [
        replace(f, checks=(id_,), advice=causes.of(f.cause).advice_for_a_case or f.advice)
        for f in found
    ]
    return Judged(result, tuple(mixed.with_masks(each, machine) for each in found))


def _unlocated(outcome: Outcome) -> Divergence:
    why = f": {evidence.headline(outcome.breakdown)}" if outcome.breakdown else ""
    return Divergence(None, remark=f"The operation at fault was not found{why}." if why else "")


def _of_wrong_values(
    id_: str, wrong: list[Comparison], divergence: Divergence, platform: Platform
) -> Finding:
    lines = []
    if divergence.operation:
        lines.append(f"first to diverge: {divergence.operation}")
        lines[-1] += f", at {divergence.source}" if divergence.source else ""
        lines += [f"  {divergence.code}"] if divergence.code else []
    lines += [divergence.remark] if divergence.remark else []
    for comparison in wrong[:_LEAVES_SHOWN]:
        lines += [evidence.headline(comparison), *(f"  {x}" for x in evidence.details(comparison))]
    if more := wrong[_LEAVES_SHOWN:]:
        lines.append(f"also wrong: {some(each.what for each in more)}")
    what = wrong[0].what if len(wrong) == 1 else f"{len(wrong)} leaves of the result"
    wrong_devices = name_devices(m.device for each in wrong for m in each.mismatches)
    summary = (
        f"{id_}: {what} {'is' if len(wrong) == 1 else 'are'} wrong when sharded, on {wrong_devices}"
    )
    if divergence.unreduced:
        return finding("missing-reduction", summary, evidence=tuple(lines))
    cause = "compiler-bug" if platform.virtual else "wrong-result"
    return finding(cause, summary, evidence=tuple(lines))


def _of_breakdown(id_: str, breakdown: Breakdown, stage: str | None) -> Finding:
    cause, headline = cause_of(breakdown), evidence.headline(breakdown)
    lines = tuple(evidence.details(breakdown))
    if cause == "interrupted" or stage == "sharded":
        return finding(cause, f"{id_}: it works on one device, but {headline}", evidence=lines)
    if stage == "judging":
        return finding("internal-error", f"{id_}: {headline}", evidence=lines)
    if breakdown.ending == "raised":
        headline = clip(breakdown.detail.strip().partition("\n")[0], 400)
        lines = tuple(_users_frames(breakdown.stack))
    return finding("broken-case", f"{id_}: {headline}", evidence=lines)


def _users_frames(stack: str) -> list[str]:
    """The last lines of the user's own code in a traceback."""
    frames = re.findall(r'^  File "(.*)", line (\d+).*\n {4}(.*)', stack, re.M)
    ours = re.compile(r"-packages/|/jaxcomm/(engine|verification)/|/lib/python3|^<")
    own = [f"{file}:{line}: {clip(code)}" for file, line, code in frames if not ours.search(file)]
    return list(dict.fromkeys(own))[-2:]


def untested(machine: Machine) -> tuple[str, ...]:
    devices = len(machine.devices)
    if machine.platform.has_cards:
        spare = [name_card(gpu) for gpu in machine.node.gpus[devices:]]
        return (f"Left out: {some(spare, 4)}.",) if spare else ()
    kind = "virtual CPU device" if machine.platform.virtual else "other accelerator"
    how = f": this run used {count(devices, kind)}" if devices else ""
    missed = "GPU" if machine.platform.virtual or not devices else "NVIDIA GPU"
    return (f"No {missed} was tested{how}.",)
