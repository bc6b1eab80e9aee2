"""Sorts the cases of a sweep into right, refused and failed, and groups the failures into bugs."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxcomm.core.causes import finding
from jaxcomm.core.events import Breakdown, Facts
from jaxcomm.core.report import Finding, Result
from jaxcomm.core.text import count
from jaxcomm.diagnosis import evidence
from jaxcomm.sweep.generator.families import Drawn
from jaxcomm.sweep.generator.program import Program
from jaxcomm.sweep.generator.source import source_of, statements
from jaxcomm.verification.cases import Judged
from jaxcomm.verification.events import CaseStage

_ABORT_ADVICE = "Report the case to JAX. It gives no wrong numbers, but would end a job."
# The compiler lacks a feature, memory, or a library that works; or JAX refuses a layout.
_ON_PURPOSE = re.compile(
    "NotImplementedError|UNIMPLEMENTED|Unsupported element type|RESOURCE_EXHAUSTED"
    "|Failed to create cuFFT|IndivisibleError"
)
_BROKEN_INVARIANT = re.compile("RET_CHECK|hlo verifier")
_FAILED_CHECK = re.compile(r"^F\d{4} .* (\w+\.\w+):\d+\]|: F \S*?(\w+\.\w+):\d+\]", re.M)


@dataclass(frozen=True)
class Symptom:
    """Failures with different symptoms are not taken for one bug."""

    cause: str
    words: str
    place: str = ""  # the compiler's source file, where it names one as it aborts


@dataclass(frozen=True)
class Failure:
    """A generated or known program that failed."""

    id: str
    symptom: Symptom
    program: Program  # with only the operations that it needs in order to fail
    drawn: Drawn | None = None  # None for a program of the regression set
    upstream: str | None = None

    @property
    def cause(self) -> str:
        return self.symptom.cause


def symptom_of(failed: Judged) -> Symptom:
    result, cause = failed.result, failed.findings[0].cause
    if result.wrong or not result.breakdowns:
        where = "on one device too" if result.known.wrong_on_one_device else "when sharded"
        return Symptom(cause, f"is wrong {where}")
    broke = result.breakdowns[0]
    if broke.ending == "raised":
        if failed.stage != "sharded":
            return Symptom(cause, "raises an internal error on one device too")
        verb = "run" if broke.phase.kind == "connect" else "compile"
        return Symptom(cause, f"does not {verb} when sharded")
    check = _FAILED_CHECK.search(broke.log)
    place = check[1] or check[2] if check else ""
    return Symptom(cause, "hangs" if cause == "hang" else "aborts the process", place)


def of_generated(judged: Judged, program: Program) -> Judged:
    """Judges a generated case. An abort always fails; an error may only mean a missing feature."""
    result, found = judged.result, judged.findings
    identity = hashlib.sha256(source_of(program).encode()).hexdigest()[:12]
    result = replace(result, facts={"title": program.title, **result.facts})
    result = result.knowing(Facts(program=identity))
    if not result.breakdowns or not found or found[0].cause == "internal-error":
        return replace(judged, result=result)
    broke, cause, lines = result.breakdowns[0], found[0].cause, [result.detail]
    if broke.ending != "raised":
        cause = "hang" if broke.ending in ("hang", "stopped") else "crash"
        lines += evidence.log_lines(broke.log)
    elif not (program.stepwise and _is_unintended(broke, judged.stage)):
        lacks_api = broke.exception in ("AttributeError", "ImportError", "ModuleNotFoundError")
        result = result.knowing(Facts(refused=True, lacks_api=lacks_api))
        detail = f"JAX refused it {result.detail}"
        return Judged(replace(result, status="skip", detail=detail, breakdowns=()))
    elif cause not in ("runtime-error", "compiler-bug"):  # such as a card's or NCCL's error
        return replace(judged, result=result)
    ended = replace(finding(cause, result.detail, evidence=tuple(lines)), advice=_ABORT_ADVICE)
    return Judged(replace(result, status="fail"), (ended,), stage=judged.stage)


def _is_unintended(error: Breakdown, stage: CaseStage | None) -> bool:
    """JAX rejects what it does not support while tracing, on one device too, or by saying so."""
    if _ON_PURPOSE.search(error.detail):
        return False
    return stage == "sharded" or (
        stage == "one device" and bool(_BROKEN_INVARIANT.search(error.detail))
    )


def grouped(failures: Sequence[Failure]) -> list[list[Failure]]:
    """Groups by symptom and operations. A failure with all those of a simpler one joins it."""
    groups: list[list[Failure]] = []

    def simplest_first(failure: Failure) -> tuple[int, bool, int]:
        program = failure.program
        return (len(program.operations), failure.drawn is None, len(source_of(program)))

    for failure in sorted(failures, key=simplest_first):
        own = set(failure.program.operations)
        for group in groups:
            simpler = set(group[0].program.operations)
            # A gradient was kept only where the program is right without it.
            if (
                group[0].symptom == failure.symptom
                and simpler <= own
                and "gradient" not in own - simpler
            ):
                group.append(failure)
                break
        else:
            groups.append([failure])
    return sorted(groups, key=len, reverse=True)


def finding_of(group: Sequence[Failure], program: Program, shown: Judged, remark: str) -> Finding:
    """Returns a group's finding. `shown` is the failure of `program`, the group's smallest."""
    how, (seen,) = group[0].symptom.words, shown.findings
    layouts = ", ".join(f"{each.name} = {each.value} as {each.spec}" for each in program.arguments)
    lines = [
        *statements(program.steps),
        f"mesh {program.mesh}; {layouts}; result as {program.out_spec}",
        *seen.evidence,
        *(f"like the known bug {each.upstream}" for each in group if each.upstream),
        *([remark] if remark else []),
    ]
    summary = f"{program.title} {how} ({count(len(group), 'case')})"
    checks = tuple(each.id for each in group)
    return replace(seen, summary=summary, evidence=tuple(lines), checks=checks)


def refusals(results: Sequence[Result]) -> tuple[str, ...]:
    refused = sum(result.known.refused for result in results)
    text = f"{count(refused, 'program')} that JAX refused with an error; the JSON report has each."
    return (text,) if refused else ()
