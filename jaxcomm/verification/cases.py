"""The result of one case, from what its worker reported."""

from dataclasses import dataclass, replace

from jaxcomm.core import causes
from jaxcomm.core.events import Comparison, NotTested
from jaxcomm.core.naming import name_card
from jaxcomm.core.node import Machine
from jaxcomm.core.report import Finding, Result, Status
from jaxcomm.core.task import Task
from jaxcomm.core.text import count, some
from jaxcomm.core.trial import Outcome, Trial
from jaxcomm.diagnosis import evidence, mixed
from jaxcomm.diagnosis.results import result_of
from jaxcomm.verification import findings
from jaxcomm.verification.events import Attempt, Caveat, Divergence, Resume, Workaround


@dataclass(frozen=True)
class Judged:
    """The result of one case, with its findings."""

    result: Result
    findings: tuple[Finding, ...] = ()
    not_tested: tuple[str, ...] = ()


def resumption(outcomes: list[Outcome]) -> Resume | None:
    """How a diagnosis goes on after the last of these has broken down, if it can."""
    first, last = outcomes[0], outcomes[-1]
    broken = findings.stage_of(first) if findings.is_the_compilers(first) else None
    in_an_attempt = findings.stage_of(last) == "searching" and last.events_of(Attempt)
    if not last.breakdown or not (in_an_attempt or (broken and last is first)):
        return None
    attempts = {a.name: a.succeeded for outcome in outcomes for a in outcome.events_of(Attempt)}
    return Resume(broken, tuple(attempts.items()))


def judge_case(
    id_: str, outcomes: list[Outcome], seconds: float, machine: Machine, has_file: bool = True
) -> Judged:
    """Later outcomes are of the diagnosis. Without `has_file` the case was generated."""
    outcome = _without_breakdowns_of_variants(outcomes[0])
    result = result_of(id_, [Trial(Task(id_, ()), (outcome,), seconds)])
    wrong = [each.what for each in outcome.events_of(Comparison) if each.mismatches]
    workarounds = [each for later in outcomes for each in later.events_of(Workaround)]
    if wrong:
        diagnosed = replace(outcome, events=(*outcome.events, *workarounds))
        found = [findings.of_wrong_values(id_, diagnosed, machine, has_file)]
        result = replace(result, facts={**result.facts, "wrong leaves": wrong})
        for operation in filter(None, (each.operation for each in outcome.events_of(Divergence))):
            place = {"operation": operation.name, "source": operation.source}
            result = replace(result, facts={**result.facts, "divergence": place})
    elif outcome.breakdown:
        found = [findings.of_breakdown(id_, outcome.breakdown, outcome)]
        status: Status = "error" if causes.of(found[0].cause).no_verdict else "fail"
        result = replace(result, status=status)
        found = [] if found[0].cause == "interrupted" else found
    else:
        caveats = outcome.events_of(Caveat)
        found = [findings.of_caveat(id_, each, has_file) for each in caveats]
        if caveats and result.status == "pass":
            result = replace(result, status="warn", detail=caveats[0].text)
    if workarounds:
        found = [findings.with_workaround(each, workarounds[-1], has_file) for each in found]
    if not has_file:
        found = [replace(f, operation=f.operation and f.operation.unplaced()) for f in found]
    gaps = outcome.events_of(NotTested) if result.status in ("pass", "warn") else []
    return Judged(
        result,
        tuple(mixed.with_masks(replace(each, checks=(id_,)), machine) for each in found),
        tuple(f"{id_}: {gap.text}." for gap in gaps),
    )


def _without_breakdowns_of_variants(outcome: Outcome) -> Outcome:
    """A program that jaxcomm has changed is not the user's, so its breakdown is no finding."""
    broke, stage = outcome.breakdown, findings.stage_of(outcome)
    if broke and stage == "searching":
        return replace(outcome, breakdown=None)
    if broke and stage == "variants" and broke.ending != "interrupted":
        text = f"a variant that would sharpen the test broke down: {evidence.headline(broke)}"
        return replace(
            outcome, events=(*outcome.events, Caveat("weak-reference", text)), breakdown=None
        )
    return outcome


def untested(machine: Machine) -> tuple[str, ...]:
    devices = len(machine.devices)
    if machine.platform.has_cards:
        spare = [name_card(gpu) for gpu in machine.node.gpus[devices:]]
        return (f"Left out: {some(spare, 4)}.",) if spare else ()
    kind = "virtual CPU device" if machine.platform.virtual else "other accelerator"
    how = f": this run used {count(devices, kind)}" if devices else ""
    missed = "GPU" if machine.platform.virtual or not devices else "NVIDIA GPU"
    return (f"No {missed} was tested{how}.",)
