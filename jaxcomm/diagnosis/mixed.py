"""The verdict on a machine with mixed GPU models, from the result of launching on them."""

from collections.abc import Sequence
from dataclasses import replace

from jaxcomm.core import catalog, causes
from jaxcomm.core.catalog import MIXED_MESH
from jaxcomm.core.events import Breakdown, Trial
from jaxcomm.core.mixed_gpus import about_models, advice_for, like_groups, separately
from jaxcomm.core.node import Machine
from jaxcomm.core.pipeline_plan import PipelinePlan
from jaxcomm.core.report import Finding, Result, Severity
from jaxcomm.core.text import clip
from jaxcomm.diagnosis import evidence
from jaxcomm.diagnosis.observations import cause_of
from jaxcomm.engine import worker_logs

_QUESTIONS = {check.id: check.question for check in catalog.CHECKS if check.question}
_ANSWERS = {"pass": "works", "warn": "works in part", "fail": "fails"}


def is_refusal(trial: Trial) -> bool:
    """XLA may refuse a mesh of mixed models by an exception, a hang or an abort."""
    found = (causes.of(cause_of(breakdown)) for breakdown in trial.breakdowns)
    return trial.task.check == MIXED_MESH and any(c.stall or c.refuses_a_mix for c in found)


def may_be_a_bad_link(refusal: Breakdown) -> bool:
    """Without XLA's own message, a refusal looks just like a link that hangs or fails."""
    return not causes.of(cause_of(refusal)).refuses_a_mix


def with_masks(found: Finding, machine: Machine) -> Finding:
    """Adds advice on which cards go together, if XLA refused a program for mixed GPU models."""
    if found.cause != "mixed-gpu-models" or len(like_groups(machine.models)) < 2:
        return found
    return replace(found, advice=advice_for(machine.models, machine.mask))


def conclude(
    machine: Machine,
    results: Sequence[Result],
    findings: Sequence[Finding],
    refusal: Breakdown | None,
    plan: PipelinePlan | None,
) -> tuple[Sequence[Result], Sequence[Finding]]:
    """Adds one finding on the mixed mesh, in place of all the checks that a refusal would break."""
    by_id = {result.id: result for result in results}
    if MIXED_MESH not in by_id or (refusal is None and by_id[MIXED_MESH].status != "pass"):
        return results, findings
    answers = [
        f"{question}{'' if check == MIXED_MESH else separately(machine.models)}: "
        + _ANSWERS.get(by_id[check].status, "not tested")
        for check, question in _QUESTIONS.items()
        if check in by_id
    ]

    def adding(outcome: str, severity: Severity, *checks: str) -> list[Finding]:
        rest = {"evidence": (*answers, *(plan.lines() if plan else ())), "checks": checks}
        return [*findings, about_models(machine.models, machine.mask, outcome, severity, **rest)]

    if refusal is None:
        return results, adding("differ, but this XLA runs one program over them", "info")
    named = worker_logs.recognise(refusal.detail, refusal.log)
    if not named and _has_other_culprit(findings, cause_of(refusal)):
        return results, adding("are unlikely to share one mesh", "warn")
    answers.append(f"XLA says: {clip(named[1], 400)}" if named else evidence.headline(refusal))
    by_id[MIXED_MESH] = replace(by_id[MIXED_MESH], status="fail")
    return list(by_id.values()), adding("cannot share one mesh", "fail", MIXED_MESH)


def _has_other_culprit(findings: Sequence[Finding], cause: str) -> bool:
    return any(f.cause == cause and (f.devices or f.links or f.suspects) for f in findings)
