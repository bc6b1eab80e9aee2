"""The host.* checks: what the survey of the node and the start of JAX show together."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jaxcomm.core import catalog
from jaxcomm.core.causes import ADVICE, NO_VERDICT, finding
from jaxcomm.core.events import Backend, Device
from jaxcomm.core.mixed_gpus import capability_groups, like_groups
from jaxcomm.core.naming import about_card, name_card
from jaxcomm.core.node import Gpu, Node
from jaxcomm.core.report import Finding, Report, Result, Status
from jaxcomm.core.text import clip, count
from jaxcomm.core.topology import Topology
from jaxcomm.core.trial import Breakdown, Outcome
from jaxcomm.core.verdict import with_verdict
from jaxcomm.diagnosis import evidence, mixed
from jaxcomm.diagnosis.observations import cause_of
from jaxcomm.engine import worker_logs
from jaxcomm.node.rules import driver, vetting
from jaxcomm.node.rules.vetting import HostResults

# Predictions that JAX cannot start on the GPUs. If it did, they were only risks.
_DISPROVED_BY_A_START = ("jax-plugin-mismatch", "driver-too-old", "driver-unavailable")
_OF_THE_SOFTWARE = ("jax-plugin-mismatch", "mixed-cuda-packages", "disk-full")
_FULL_SHARE = 0.9
_DROPPED_ADVICE = (
    "A job here would go on with one GPU fewer. Look for Xid errors in dmesg, and reset the card "
    "(nvidia-smi -r). Until it works, leave it out with CUDA_VISIBLE_DEVICES."
)


@dataclass(frozen=True)
class Requirements:
    platform: str
    gpus: int | None
    needs_cuda: bool = False  # no other accelerator will do


def node_of(survey: Outcome) -> Node:
    return next(reversed(survey.events_of(Node)), Node())


def backend_of(startup: Outcome) -> Backend | None:
    return None if startup.breakdown else startup.events_of(Backend)[0]


def with_every_gpu(backend: Backend, node: Node) -> Backend:
    """Adds the GPUs that XLA has dropped, so that the others keep their numbers."""
    dropped = (node.gpus[position] for position in _dropped(node, backend))
    added = [Device(gpu.name, gpu.ordinal or 0, capability=gpu.capability) for gpu in dropped]
    devices = sorted([*backend.devices, *added], key=lambda device: device.ordinal)
    return replace(backend, devices=tuple(devices))


def topology_of(report: Report, backend: Backend) -> Topology:
    """The report's devices that JAX can use."""
    assert backend.platform is not None
    usable = {device.ordinal for device in backend.devices}
    gpus = [gpu if gpu.ordinal in usable else Gpu() for gpu in mixed.cards_of(report)]
    devices = tuple(n for n, device in enumerate(report.devices) if device.ordinal in usable)
    models, capabilities = like_groups(gpus), capability_groups(gpus)
    return Topology(devices, backend.platform, models=models, capabilities=capabilities)


def _dropped(node: Node, backend: Backend) -> list[int]:
    """XLA goes on without a GPU on which it can make no context."""
    if backend.platform != "gpu" or backend.foreign:
        return []
    used = {device.ordinal for device in backend.devices}
    return [
        position
        for position, gpu in enumerate(node.gpus)
        if gpu.ordinal not in (None, *used) and not gpu.mig_enabled
    ]


def describing(report: Report, node: Node, backend: Backend | None = None) -> Report:
    """Adds the facts. Each of JAX's GPUs is matched with its card by the CUDA ordinal."""
    gpus, nccl = node.gpus, node.nccl
    if backend:
        devices = backend.devices
        if backend.platform == "gpu" and not backend.foreign:
            known = {gpu.ordinal: gpu for gpu in gpus}
            used = [known.get(d.ordinal) or Gpu(d.model, ordinal=d.ordinal) for d in devices]
            gpus = (*used, *(gpu for gpu in gpus if gpu not in used))
            devices = tuple(
                replace(device, uuid=card.uuid, pci_address=card.pci_address)
                for device, card in zip(devices, used, strict=True)
            )
            nccl = replace(nccl, xla=backend.nccl) if nccl and backend.nccl else nccl
        versions = {**report.versions, **backend.versions}
        report = replace(report, platform=backend.platform, devices=devices, versions=versions)
    return replace(
        report, gpus=gpus, driver=node.driver, gpu_pairs=node.pairs, host=node.host, nccl=nccl
    )


def judge_inventory(survey: Outcome) -> HostResults:
    verdict = vetting.vet(node_of(survey), (*vetting.RULES, vetting.MODELS_RULE))
    _add_failed_survey(verdict, node_of(survey), survey.breakdown)
    return verdict


def judge_start(
    node: Node, survey: Outcome, startup: Outcome, demands: Requirements
) -> HostResults:
    backend = backend_of(startup)
    on_gpus = backend is not None and backend.platform == "gpu"
    cpu_wanted = demands.platform == "cpu" or driver.hides_all_on_purpose(node)

    def adjust(found: Finding) -> Finding:
        if cpu_wanted and found.cause not in _OF_THE_SOFTWARE:
            return replace(found, severity="info")
        disproved = found.cause in _DISPROVED_BY_A_START and (on_gpus or (cpu_wanted and backend))
        return replace(found, severity="warn") if disproved else found

    verdict = vetting.vet(node, vetting.RULES, adjust)
    if cpu_wanted:  # the GPUs' findings were set aside, so their checks must not read as passed
        of_gpus = ("host.driver", "host.gpus", "host.links")
        verdict.results = [result for result in verdict.results if result.id not in of_gpus]
    else:
        _add_failed_survey(verdict, node, survey.breakdown)
    if backend:
        verdict.add("host.jax")
        if backend.foreign and demands.needs_cuda:
            _add_foreign_backend(verdict, backend)
        else:
            verdict.add("host.devices", _devices(node, backend, startup.log, demands, cpu_wanted))
            _withhold_verdict_on_busy_gpus(verdict)
    said = startup.breakdown.detail + startup.log if startup.breakdown else ""
    if node.gpus and all(_is_held_by_a_job(gpu, said) for gpu in node.gpus):
        summary = "JAX does not start, as other jobs hold every GPU"
        verdict.add("host.jax", [finding("gpu-busy", summary, "warn")])
        _withhold_verdict_on_busy_gpus(verdict)
    else:
        _add_breakdown(verdict, "host.jax", startup.breakdown, "JAX does not start")
    return verdict


def _add_foreign_backend(verdict: HostResults, backend: Backend) -> None:
    models = Counter(device.model for device in backend.devices)
    found = " and ".join(f"{number} x {model}" for model, number in models.items())
    summary = f"JAX runs on {found} ({backend.foreign}), which jaxcomm cannot check"
    verdict.results.append(Result("host.devices", "error", summary))
    verdict.findings.append(finding("unsupported-accelerator", summary, checks=("host.devices",)))


def _withhold_verdict_on_busy_gpus(verdict: HostResults) -> None:
    """A card that another job keeps from us is neither at fault nor tested."""
    result = verdict.results[-1]
    busy = [f for f in verdict.findings if f.checks == (result.id,) and f.cause == "gpu-busy"]
    if busy and result.status == "warn":
        verdict.results[-1] = replace(result, status="error")


def _add_failed_survey(verdict: HostResults, node: Node, breakdown: Breakdown | None) -> None:
    _add_breakdown(verdict, "host.driver", breakdown, "the survey of the node failed")
    if breakdown and breakdown.ending == "hang" and breakdown.phase.kind in ("connect", "run"):
        asked = [
            n for n, gpu in enumerate(node.gpus) if gpu.uuid and gpu.uuid in breakdown.phase.name
        ]
        about = "".join(f" about {name_card(node.gpus[position])}" for position in asked)
        verdict.findings[-1] = replace(
            verdict.findings[-1],
            summary=f"the NVIDIA driver does not answer{about}",
            devices=tuple(asked),
            advice=ADVICE["gpu-lost"],
        )


def _add_breakdown(
    verdict: HostResults, check: str, breakdown: Breakdown | None, summary: str
) -> None:
    if breakdown is None:
        return
    cause, headline = cause_of(breakdown), evidence.headline(breakdown)
    status: Status = "error" if cause in NO_VERDICT else "fail"
    verdict.results = [result for result in verdict.results if result.id != check]
    verdict.results.append(Result(check, status, headline, breakdowns=(breakdown,)))
    if cause == "interrupted":
        return
    lines = (headline, *(f"  {line}" for line in evidence.details(breakdown)))
    if named := worker_logs.recognise(breakdown.detail, breakdown.log):
        summary, lines = f"{summary}: {clip(named[1])}", ()
    # The survey may have predicted this very failure.
    for earlier in [
        found for found in verdict.findings if found.cause == cause and not found.devices
    ]:
        verdict.findings.remove(earlier)
        lines = (earlier.summary, *earlier.evidence, *lines)
    verdict.findings.append(finding(cause, summary, evidence=lines, checks=(check,)))


def _devices(
    node: Node, backend: Backend, log: str, demands: Requirements, cpu_wanted: bool
) -> Iterator[Finding]:
    gpus = len(backend.devices) if backend.platform == "gpu" else 0
    present = driver.gpus_present(node)
    sees = f"JAX sees {count(gpus, 'GPU')}"
    dropped = [position for position in _dropped(node, backend) if not node.gpus[position].lost]
    yield from (_of_dropped_gpu(position, node.gpus[position], log) for position in dropped)
    if not gpus and present and not cpu_wanted:
        reasons = (_why_on_cpu(node, backend, log), *driver.container_hint(node))
        yield finding("cpu-fallback", f"JAX runs on the CPU, although {present}", evidence=reasons)
        if len(node.gpus) < (demands.gpus or 0):
            shown = f"{count(len(node.gpus), 'GPU')} can be seen"
            yield finding("missing-gpu", f"{shown}, against --expect-gpus {demands.gpus}")
    elif gpus + len(dropped) < max(demands.gpus or 0, demands.platform == "gpu"):
        wanted = f"--expect-gpus {demands.gpus}" if demands.gpus else "--platform gpu"
        reasons = () if gpus else (_why_on_cpu(node, backend, log),)
        yield finding("missing-gpu", f"{sees}, against {wanted}", evidence=reasons)
    elif demands.gpus is not None and gpus > demands.gpus:
        yield finding("extra-gpu", f"{sees}, against --expect-gpus {demands.gpus}", "warn")


def _of_dropped_gpu(position: int, gpu: Gpu, log: str) -> Finding:
    reason = worker_logs.why_dropped(log, gpu.ordinal or 0)
    said = (f"XLA says: {clip(reason, 400)}",) if reason else ()
    if _is_held_by_a_job(gpu, reason):
        problem = "is held by another job, so JAX cannot use it"
        return about_card(position, gpu, "gpu-busy", problem, "warn", evidence=said)
    problem = "is shown by CUDA, but JAX cannot use it"
    found = about_card(position, gpu, "missing-gpu", problem, "fail", evidence=said)
    return replace(found, advice=_DROPPED_ADVICE)


def _is_held_by_a_job(gpu: Gpu, reason: str) -> bool:
    """`reason` is CUDA's, for making no context on the card."""
    if "DEVICE_UNAVAILABLE" in reason:
        return gpu.compute_mode == "exclusive"
    is_full = (gpu.memory_used_mib or 0) > _FULL_SHARE * (gpu.memory_total_mib or math.inf)
    return is_full and "OUT_OF_MEMORY" in reason


def _why_on_cpu(node: Node, backend: Backend, log: str) -> str:
    if backend.foreign:
        return f"JAX runs on its {backend.foreign} backend"
    if backend.cpu_setting:
        return f"{backend.cpu_setting} asks for that; pass --platform cpu if it is meant"
    if node.host and node.host.device_mask is not None and node.driver.cards and not node.gpus:
        return f"CUDA_VISIBLE_DEVICES={node.host.device_mask} hides every GPU"
    if not driver.gpus_present(node):
        return "neither an NVIDIA driver nor the PCI bus shows a GPU"
    if error := worker_logs.plugin_error(log):
        return f"the CUDA plugin says: {clip(error, 600)}"
    if node.host and not any(name.endswith("-plugin") for name in node.host.packages):
        return "no CUDA plugin for JAX is installed"
    return f"JAX says: {clip(backend.gpu_error or 'nothing', 600)}"


def may_run_programs(verdict: HostResults, backend: Backend | None) -> bool:
    """Passes on virtual devices would only mislead someone who needs GPUs."""
    if backend is None:
        return False
    refused = any(r.id == "host.devices" and r.status in ("fail", "error") for r in verdict.results)
    return not refused or (backend.platform == "gpu" and not backend.foreign)


def conclude_inventory(
    report: Report, vetted: vetting.HostResults, cancelled: str | None = None, seconds: float = 0.0
) -> Report:
    results = sorted(vetted.results, key=lambda result: list(catalog.BY_ID).index(result.id))
    gaps = [*vetting.unknowns(report.node), "No program was run: use jaxcomm check."]
    if not report.gpus:
        gaps.insert(0, f"No GPU was {'examined' if driver.gpus_present(report.node) else 'found'}.")
    report = replace(report, results=tuple(results), findings=tuple(vetted.findings))
    return with_verdict(
        replace(report, not_tested=tuple(gaps), seconds=round(seconds, 2)), cancelled
    )
