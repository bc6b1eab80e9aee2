"""The host.* checks: what the survey of the node and the start of JAX show together."""

from collections import Counter
from dataclasses import replace

from jaxcomm.core import catalog, causes
from jaxcomm.core.causes import finding
from jaxcomm.core.events import Backend, Breakdown, Outcome
from jaxcomm.core.naming import name_card
from jaxcomm.core.node import Machine, Node
from jaxcomm.core.report import Finding, Result
from jaxcomm.core.text import clip
from jaxcomm.diagnosis import evidence
from jaxcomm.diagnosis.observations import cause_of
from jaxcomm.engine import worker_logs
from jaxcomm.node import devices, other_jobs
from jaxcomm.node.devices import Requirements
from jaxcomm.node.rules import driver, vetting
from jaxcomm.node.rules.vetting import HostResults


def node_of(survey: Outcome) -> Node:
    return next(reversed(survey.events_of(Node)), Node())


def backend_of(startup: Outcome) -> Backend | None:
    return None if startup.breakdown else startup.events_of(Backend)[0]


def said_by(startup: Outcome) -> str:
    return f"{startup.breakdown.detail}\n{startup.log}" if startup.breakdown else startup.log


def judge_start(node: Node, survey: Outcome, startup: Outcome, needs: Requirements) -> HostResults:
    backend = backend_of(startup)
    on_gpus = backend is not None and backend.name == "gpu"
    cpu_wanted = needs.cpu_only or driver.hides_all_on_purpose(node)

    def adjust(found: Finding) -> Finding:
        if cpu_wanted and not causes.of(found.cause).matters_on_cpu:
            return replace(found, severity="info")
        disproved = causes.of(found.cause).stops_jax and (on_gpus or (cpu_wanted and backend))
        return replace(found, severity="warn") if disproved else found

    judged = vetting.vet(node, vetting.RULES, adjust)
    if cpu_wanted:  # the GPUs' findings were set aside, so their checks must not read as passed
        judged.results = [r for r in judged.results if not catalog.BY_ID[r.id].of_gpus]
    else:
        add_failed_survey(judged, node, survey.breakdown)
    if backend:
        judged.add(catalog.JAX_STARTS)
        if backend.foreign and needs.needs_cuda:
            _add_foreign_backend(judged, backend)
        else:
            judged.add(
                catalog.DEVICES_FOUND, devices.vet(node, backend, startup.log, needs, cpu_wanted)
            )
            _withhold_verdict_on_busy_gpus(judged)
    said = said_by(startup) if startup.breakdown else ""
    if node.gpus and all(other_jobs.is_held(gpu, said) for gpu in node.gpus):
        summary = "JAX does not start, as other jobs hold every GPU"
        judged.add(catalog.JAX_STARTS, [finding("gpu-busy", summary, "warn")])
        _withhold_verdict_on_busy_gpus(judged)
    else:
        _add_breakdown(judged, catalog.JAX_STARTS, startup.breakdown, "JAX does not start")
    return judged


def cards_to_start_alone(node: Node, startup: Outcome) -> dict[int, int]:
    """Maps positions to ordinals if JAX hung at its start, which a single bad card can cause."""
    broke = startup.breakdown
    cards = {n: gpu.ordinal for n, gpu in enumerate(node.gpus) if gpu.ordinal is not None}
    hung = broke and broke.phase.kind == "start" and cause_of(broke) == "hang"
    return cards if hung and len(cards) > 1 else {}


def blame_hung_start(judged: HostResults, node: Node, alone: dict[int, Outcome]) -> None:
    hung = tuple(
        n for n, each in alone.items() if each.breakdown and each.breakdown.ending == "hang"
    )
    if hung and any(map(backend_of, alone.values())):
        cards = " and ".join(name_card(node.gpus[position]) for position in hung)
        judged.findings[-1] = replace(
            judged.findings[-1],
            summary=f"JAX hangs as it starts on {cards}, and starts on other cards alone",
            devices=hung,
            advice=causes.of("gpu-lost").advice,
        )


def _add_foreign_backend(judged: HostResults, backend: Backend) -> None:
    models = Counter(device.model for device in backend.devices)
    found = " and ".join(f"{number} x {model}" for model, number in models.items())
    summary = f"JAX runs on {found} ({backend.foreign}), which jaxcomm cannot check"
    judged.results.append(Result(catalog.DEVICES_FOUND, "error", summary))
    judged.findings.append(
        finding("unsupported-accelerator", summary, checks=(catalog.DEVICES_FOUND,))
    )


def _withhold_verdict_on_busy_gpus(judged: HostResults) -> None:
    """Gives no verdict if another job holds a card: it is neither at fault nor tested."""
    result = judged.results[-1]
    busy = [f for f in judged.findings if f.checks == (result.id,) and f.cause == "gpu-busy"]
    if busy and result.status == "warn":
        judged.results[-1] = replace(result, status="error")


def add_failed_survey(judged: HostResults, node: Node, breakdown: Breakdown | None) -> None:
    _add_breakdown(judged, catalog.DRIVER, breakdown, "the survey of the node failed")
    if breakdown and breakdown.ending == "hang" and breakdown.phase.kind in ("connect", "run"):
        asked = breakdown.phase.devices
        about = "".join(f" about {name_card(node.gpus[position])}" for position in asked)
        judged.findings[-1] = replace(
            judged.findings[-1],
            summary=f"the NVIDIA driver does not answer{about}",
            devices=asked,
            advice=causes.of("gpu-lost").advice,
        )


def _add_breakdown(
    judged: HostResults, check: str, breakdown: Breakdown | None, summary: str
) -> None:
    if breakdown is None:
        return
    cause, headline = cause_of(breakdown), evidence.headline(breakdown)
    summary = "jaxcomm itself failed" if causes.of(cause).ours else summary
    judged.results = [result for result in judged.results if result.id != check]
    judged.results.append(Result(check, causes.of(cause).status, headline, breakdowns=(breakdown,)))
    if cause == "interrupted":
        return
    lines = (headline, *(f"  {line}" for line in evidence.details(breakdown)))
    if named := worker_logs.recognise(breakdown.detail, breakdown.log):
        summary, lines = f"{summary}: {clip(named[1])}", ()
    # The survey may have predicted this very failure.
    for earlier in [
        found for found in judged.findings if found.cause == cause and not found.devices
    ]:
        judged.findings.remove(earlier)
        lines = (earlier.summary, *earlier.evidence, *lines)
    judged.findings.append(finding(cause, summary, evidence=lines, checks=(check,)))


def may_run_programs(judged: HostResults, machine: Machine) -> bool:
    """Returns whether to run checks. Passes on virtual devices would mislead if GPUs are needed."""
    troubled = (result.id for result in judged.results if result.status in ("fail", "error"))
    if machine.platform.has_cards:
        return len(machine.unusable) < len(machine.devices)
    return catalog.DEVICES_FOUND not in troubled
