"""Sorts the cases of a sweep into right, refused and failed, and groups the failures into bugs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxcomm.core.causes import finding
from jaxcomm.core.report import Finding, Result
from jaxcomm.core.text import count
from jaxcomm.diagnosis import evidence
from jaxcomm.sweep.generator.program import Program, source_of
from jaxcomm.verification.cases import Judged

_ABORT_ADVICE = "Report the case to JAX. It gives no wrong numbers, but would end a job."


@dataclass(frozen=True)
class Failure:
    """A generated or known program that failed."""

    id: str
    cause: str
    program: Program  # with only the operations that it needs in order to fail
    choices: dict[str, int] | None = None  # None for a program of the regression set
    upstream: str | None = None


def of_generated(judged: Judged, program: Program) -> Judged:
    """An error from JAX is no wrong result, whereas an abort is a failure in any phase."""
    result, found = judged.result, judged.findings
    identity = hashlib.sha256(source_of(program).encode()).hexdigest()[:12]
    result = replace(result, facts={"title": program.title, "program": identity, **result.facts})
    if result.breakdowns and found and found[0].cause != "internal-error":
        broke = result.breakdowns[0]
        if broke.ending == "raised":
            detail, facts = f"JAX refused it {result.detail}", {**result.facts, "refused": True}
            return Judged(replace(result, status="skip", detail=detail, facts=facts, breakdowns=()))
        cause = "hang" if broke.ending in ("hang", "stopped") else "crash"
        lines = (result.detail, *evidence.log_lines(broke.log))
        found = (replace(finding(cause, result.detail, evidence=lines), advice=_ABORT_ADVICE),)
        result = replace(result, status="fail")
    return Judged(result, found)


def grouped(failures: Sequence[Failure]) -> list[list[Failure]]:
    """By cause and operations. A failure that holds all those of a simpler one joins that one."""
    groups: list[list[Failure]] = []

    def simplest_first(failure: Failure) -> tuple[int, bool, int]:
        program = failure.program
        return (len(program.operations), failure.choices is None, len(source_of(program)))

    for failure in sorted(failures, key=simplest_first):
        own = set(failure.program.operations)
        for group in groups:
            simpler = set(group[0].program.operations)
            # A gradient was kept only where the program is right without it.
            if (
                group[0].cause == failure.cause
                and simpler <= own
                and "gradient" not in own - simpler
            ):
                group.append(failure)
                break
        else:
            groups.append([failure])
    return sorted(groups, key=len, reverse=True)


def finding_of(group: Sequence[Failure], program: Program, shown: Judged, remark: str) -> Finding:
    """`shown` is the failure of `program`, the smallest of the group."""
    cause, (seen,) = group[0].cause, shown.findings
    how = {"crash": "aborts the process", "hang": "hangs"}.get(cause, "is wrong when sharded")
    layouts = ", ".join(f"{each.name} = {each.value} as {each.spec}" for each in program.arguments)
    lines = [
        *(f"x = {step.code}" for step in program.steps),
        f"mesh {program.mesh}; {layouts}; result as {program.out_spec}",
        *seen.evidence,
        *(f"like the known bug {each.upstream}" for each in group if each.upstream),
        *([remark] if remark else []),
    ]
    summary = f"{program.title} {how} ({count(len(group), 'case')})"
    checks = tuple(each.id for each in group)
    return replace(seen, summary=summary, evidence=tuple(lines), checks=checks)


def refusals(results: Sequence[Result]) -> tuple[str, ...]:
    refused = sum("refused" in result.facts for result in results)
    text = f"{count(refused, 'program')} that JAX refused with an error; the JSON report has each."
    return (text,) if refused else ()
