"""The verdict on a box of mixed models, once real launches have decided."""

from collections.abc import Sequence
from dataclasses import replace

from jaxcomm.core.mixed_gpus import about_models, advice_for, like_groups, separately
from jaxcomm.core.node import Gpu
from jaxcomm.core.report import Finding, Report, Result, Severity
from jaxcomm.core.text import clip
from jaxcomm.core.trial import Breakdown, Trial
from jaxcomm.diagnosis import evidence
from jaxcomm.diagnosis.observations import STALLS, cause_of
from jaxcomm.engine import worker_logs

MESH = "mixed.mesh"
_QUESTIONS = {
    "mixed.per-device": "programs on single devices",
    MESH: "one sharded program over all devices",
    "mixed.pipeline": "a pipeline between the groups of like devices",
    "mixed.groups-agree": "the same train step in each group, compared",
}
_REFUSALS = ("mixed-gpu-models", "unsupported-gpu-arch")  # the latter: code for another GPU
_ANSWERS = {"pass": "works", "warn": "works in part", "fail": "fails"}


def is_refusal(trial: Trial) -> bool:
    """XLA may refuse a mesh of mixed models by an exception, a hang or an abort."""
    causes = {cause_of(breakdown) for breakdown in trial.breakdowns}
    return trial.task.check == MESH and bool(causes & {*STALLS, *_REFUSALS})


def cards_of(report: Report) -> list[Gpu]:
    """The run's devices under the names that XLA compares. One that it cannot use has none."""
    unusable = unusable_devices(report)
    return [
        Gpu() if n in unusable else Gpu(d.model, d.uuid, d.ordinal, capability=d.capability)
        for n, d in enumerate(report.devices)
    ]


def unusable_devices(report: Report) -> set[int]:
    about = (f for f in report.findings if f.checks == ("host.devices",) or f.cause == "gpu-lost")
    return {device for found in about for device in found.devices}


def with_masks(found: Finding, report: Report) -> Finding:
    """Where XLA refused a program for its mix of models, says which cards go together."""
    gpus = cards_of(report)
    if found.cause != "mixed-gpu-models" or len(like_groups(gpus)) < 2:
        return found
    return replace(found, advice=advice_for(gpus, report.environment.get("CUDA_VISIBLE_DEVICES")))


def conclude(report: Report, refusal: Breakdown | None, allow_mixed: bool) -> Report:
    """Adds the one finding that stands for all that a refused mesh would have broken."""
    results = {result.id: result for result in report.results}
    if MESH not in results or (refusal is None and results[MESH].status != "pass"):
        return report
    gpus, mask = cards_of(report), report.environment.get("CUDA_VISIBLE_DEVICES")
    how = {check: separately(gpus) for check in _QUESTIONS if check != MESH}
    answers = [
        f"{question}{how.get(check, '')}: {_ANSWERS.get(results[check].status, 'not tested')}"
        for check, question in _QUESTIONS.items()
        if check in results
    ]
    if refusal is None:
        outcome = "differ, but this XLA runs one program over them"
        note = about_models(gpus, mask, outcome, "info", evidence=tuple(answers))
        return replace(report, findings=(*report.findings, note))
    named = worker_logs.recognise(refusal.detail, refusal.log)
    if not named and _has_other_culprit(report.findings, cause_of(refusal)):
        note = about_models(
            gpus, mask, "are unlikely to share one mesh", "warn", evidence=tuple(answers)
        )
        return replace(report, findings=(*report.findings, note))
    answers.append(f"XLA says: {clip(named[1], 400)}" if named else evidence.headline(refusal))
    severity: Severity = "warn" if allow_mixed and _all_else_passed(report.results) else "fail"
    found = about_models(
        gpus, mask, "cannot share one mesh", severity, evidence=tuple(answers), checks=(MESH,)
    )
    results[MESH] = replace(results[MESH], status="warn" if severity == "warn" else "fail")
    return replace(report, results=tuple(results.values()), findings=(*report.findings, found))


def _has_other_culprit(findings: Sequence[Finding], cause: str) -> bool:
    return any(found.cause == cause and (found.devices or found.links) for found in findings)


def _all_else_passed(results: Sequence[Result]) -> bool:
    others = [result for result in results if result.id != MESH]
    answered = all(result.status == "pass" for result in others if result.id in _QUESTIONS)
    return answered and not any(result.status in ("fail", "error") for result in others)
