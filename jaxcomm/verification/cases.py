"""The result of one case, from what its worker reported."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from jaxcomm.core import causes, conclusion
from jaxcomm.core.conclusion import Invocation
from jaxcomm.core.events import Comparison, Facts, NotTested, Outcome, Trial
from jaxcomm.core.naming import name_card
from jaxcomm.core.node import Machine
from jaxcomm.core.report import Finding, Report, Result
from jaxcomm.core.task import Task
from jaxcomm.core.text import count, some
from jaxcomm.core.verdict import has_reference
from jaxcomm.core.wire import Event
from jaxcomm.diagnosis import evidence, mixed
from jaxcomm.diagnosis.observations import cause_of
from jaxcomm.diagnosis.results import result_of
from jaxcomm.engine.cancellation import Cancellation
from jaxcomm.verification import findings
from jaxcomm.verification.events import (
    ON_ONE_DEVICE,
    Attempt,
    CaseStage,
    Caveat,
    Divergence,
    Resume,
    Workaround,
)

_ONLY_COMPILED = NotTested("its values, as it was only compiled")
_LEFT_OUT = (
    "Whether a whole job fits: a figure for a target is of one program, without autotuning, other "
    "live arrays, NCCL's buffers or CUDA's own memory."
)


@dataclass(frozen=True)
class Judged:
    """The result of one case, with its findings."""

    result: Result
    findings: tuple[Finding, ...] = ()
    not_tested: tuple[str, ...] = ()
    stage: CaseStage | None = None  # the last that its examination reached

    @staticmethod
    def of(id_: str, found: Finding) -> "Judged":
        """Makes the result that one finding decides."""
        status = "warn" if found.severity == "warn" else causes.of(found.cause).status
        return Judged(Result(id_, status, found.summary), (replace(found, checks=(id_,)),))

    def with_rerun(self, command: str) -> "Judged":
        return replace(self, findings=tuple(replace(each, rerun=command) for each in self.findings))


def resumption(outcomes: list[Outcome]) -> Resume | None:
    """Returns how a new worker can resume the diagnosis after the last broke down, or None."""
    first, last = outcomes[0], outcomes[-1]
    broken = findings.stage_of(first) if findings.is_the_compilers(first) else None
    in_an_attempt = findings.stage_of(last) == "searching" and last.events_of(Attempt)
    can_go_on = in_an_attempt or (broken and last is first)
    if not last.breakdown or last.breakdown.cause == "internal-error" or not can_go_on:
        return None
    return Resume(broken, tuple(_attempts(outcomes).items()))


def _attempts(outcomes: list[Outcome]) -> dict[str, bool]:
    return {a.name: a.succeeded for outcome in outcomes for a in outcome.events_of(Attempt)}


def judge_case(
    id_: str, outcomes: list[Outcome], seconds: float, machine: Machine, has_file: bool = True
) -> Judged:
    """Judges a case. Later outcomes come from its diagnosis. A generated case has no file."""
    outcome = _without_breakdowns_of_variants(outcomes[0])
    result = result_of(id_, [Trial(Task(id_, ()), (outcome,), seconds)])
    wrong = [each.what for each in outcome.events_of(Comparison) if each.mismatches]
    workarounds = [each for later in outcomes for each in later.events_of(Workaround)]
    if wrong:
        diagnosed = replace(outcome, events=(*outcome.events, *workarounds))
        found = [findings.of_wrong_values(id_, diagnosed, machine, has_file)]
        result = result.knowing(Facts(wrong_leaves=tuple(wrong)))
        for operation in filter(None, (each.operation for each in outcome.events_of(Divergence))):
            place = {"operation": operation.name, "source": operation.source}
            result = replace(result, facts={**result.facts, "divergence": place})
    elif outcome.breakdown:
        alone_too = not _attempts(outcomes).get(ON_ONE_DEVICE, True)
        found = [findings.of_breakdown(id_, outcome.breakdown, outcome, alone_too)]
        result = replace(result, status=causes.of(found[0].cause).status)
        found = [] if found[0].cause == "interrupted" else found
    else:
        caveats = outcome.events_of(Caveat)
        found = [findings.of_caveat(id_, each, has_file) for each in caveats]
        if failing := [each for each in caveats if each.cause in findings.FAILING_CAVEATS]:
            result = replace(result, status="fail", detail=failing[0].text)
        elif unknown := [each for each in caveats if causes.of(each.cause).no_verdict]:
            result = replace(result, status="error", detail=unknown[0].text)
        elif result.was_only_compiled:
            result = replace(result, status="pass", detail="")
            outcome = replace(outcome, events=(*outcome.events, _ONLY_COMPILED))
        elif not has_reference(result):
            result = replace(result, status="error", detail="it was compared with no reference")
        elif caveats:
            result = replace(result, status="warn", detail=caveats[0].text)
    if workarounds:
        found = [findings.with_workaround(each, workarounds[-1], has_file) for each in found]
    ours = [b for each in outcomes if (b := each.breakdown) and b.cause == "internal-error"]
    if ours and result.status == "fail":
        line = f"its diagnosis ended early, as jaxcomm itself failed {evidence.headline(ours[0])}"
        found = [replace(each, evidence=(*each.evidence, line)) for each in found]
    if not has_file:
        found = [replace(f, operation=f.operation and f.operation.unplaced()) for f in found]
    gaps = [] if wrong or outcome.breakdown else outcome.events_of(NotTested)
    return Judged(
        result,
        tuple(mixed.with_masks(replace(each, checks=(id_,)), machine) for each in found),
        tuple(f"{id_}: {gap.text}." for gap in gaps),
        findings.stage_of(outcome),
    )


def _without_breakdowns_of_variants(outcome: Outcome) -> Outcome:
    """Drops the breakdown of a program that jaxcomm changed, or turns it into a warning."""
    broke, stage = outcome.breakdown, findings.stage_of(outcome)
    if broke and stage == "searching":
        return replace(outcome, breakdown=None)
    if broke and stage == "variants" and cause_of(broke) not in ("interrupted", "internal-error"):
        text = f"a variant that would sharpen the test broke down: {evidence.headline(broke)}"
        return replace(
            outcome, events=(*outcome.events, Caveat("weak-reference", text)), breakdown=None
        )
    return outcome


def conclude(
    invocation: Invocation,
    machine: Machine,
    judged: Sequence[Judged],
    cancellation: Cancellation,
    gaps: Iterable[str] = (),
) -> Report:
    """Makes the report of these cases."""
    if any(cost.target for each in judged for cost in each.result.costs):
        gaps = [*gaps, _LEFT_OUT]
    return conclusion.conclude(
        invocation,
        machine,
        [each.result for each in judged],
        [found for each in judged for found in each.findings],
        cancellation.reason,
        not_tested=[*untested(machine), *gaps, *(g for each in judged for g in each.not_tested)],
        seconds=cancellation.elapsed,
    )


def announcer(id_: str, show: Callable[[str, str], object]) -> Callable[[Event], None]:
    """Makes a listener that shows a case's first wrong values before their diagnosis begins."""
    shown = False

    def hear(event: Event) -> None:
        nonlocal shown
        if isinstance(event, Comparison) and event.mismatches and not shown:
            shown = True
            show("wrong values", f"{id_}: {evidence.headline(event)}")

    return hear


def untested(machine: Machine) -> tuple[str, ...]:
    devices = len(machine.devices)
    if machine.platform.has_cards:
        spare = [name_card(gpu) for gpu in machine.node.gpus[devices:]]
        return (f"Left out: {some(spare, 4)}.",) if spare else ()
    kind = "virtual CPU device" if machine.platform.virtual else "other accelerator"
    how = f": this run used {count(devices, kind)}" if devices else ""
    missed = "GPU" if machine.platform.virtual or not devices else "NVIDIA GPU"
    return (f"No {missed} was tested{how}.",)
