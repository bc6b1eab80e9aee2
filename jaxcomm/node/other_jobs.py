"""Separates failures that another job on a card caused, which give no verdict, from faults."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jaxcomm.core import causes
from jaxcomm.core.events import Breakdown, Outcome, Trial
from jaxcomm.core.naming import about_card
from jaxcomm.core.node import Gpu, Machine, Node
from jaxcomm.core.report import Finding
from jaxcomm.core.text import clip, name_devices
from jaxcomm.diagnosis import evidence
from jaxcomm.diagnosis.observations import cause_of, root_breakdown
from jaxcomm.engine import worker_logs
from jaxcomm.node.rules import cards, links

# A context, NCCL's buffers and the quick level's arrays fit into this with room to spare.
_ROOM_MIB = 2048
_BUSY = "gpu-busy"


def is_filled(gpu: Gpu) -> bool:
    """Returns whether another job leaves so little memory that checks would fail, or starve it."""
    return bool(cards.occupants(gpu)) and _lacks_room(gpu)


def is_held(gpu: Gpu, reason: str) -> bool:
    """Returns whether another job explains `reason`, CUDA's error in creating a context."""
    if "DEVICE_UNAVAILABLE" in reason and gpu.compute_mode == "exclusive":
        return True
    return "OUT_OF_MEMORY" in reason and _may_be_shared(gpu)


def with_newcomers(node: Node, later: Node) -> Node:
    """Updates the cards that are now full. The others may hold only a worker of our own."""
    filled = {gpu.uuid: gpu for gpu in later.gpus if gpu.uuid and _lacks_room(gpu)}
    gpus = (
        replace(gpu, memory_used_mib=now.memory_used_mib, processes=now.processes)
        if (now := filled.get(gpu.uuid or ""))
        else gpu
        for gpu in node.gpus
    )
    return replace(node, gpus=tuple(gpus))


def ran_out_of_memory(outcomes: Sequence[Outcome]) -> bool:
    """Searches all logs, as running out of memory can show as the other ranks' hang or abort."""
    return any(
        worker_logs.speaks_of_memory(f"{each.breakdown.detail}\n{each.breakdown.log}")
        for each in outcomes
        if each.breakdown
    )


def excused(trial: Trial, gpus: Mapping[int, Gpu]) -> Trial:
    """Marks the trial as interrupted if another job explains its breakdown.

    Wrong values still count. `gpus` maps each device to its card.
    """
    root = root_breakdown(trial)
    held = (
        tuple(
            n for n in sorted(trial.task.devices) if n in gpus and _explains(gpus[n], trial, root)
        )
        if root
        else ()
    )
    if not root or not held:
        return trial
    detail = f"could not go on, as another job uses {name_devices(held)}: {clip(root.detail, 300)}"

    def cut_short(broke: Breakdown) -> Breakdown:
        phase = replace(broke.phase, devices=held)
        return replace(broke, ending="interrupted", detail=detail, phase=phase, cause=_BUSY)

    outcomes = (
        replace(o, breakdown=o.breakdown and cut_short(o.breakdown)) for o in trial.outcomes
    )
    return replace(trial, outcomes=tuple(outcomes))


def findings_of(trials: Sequence[Trial], machine: Machine) -> list[Finding]:
    """Returns a finding for each card on which another job interrupted trials."""
    spoiled: dict[int, list[tuple[str, Breakdown]]] = {}
    for trial in trials:
        for broke in (each for each in trial.breakdowns[:1] if each.cause == _BUSY):
            for device in broke.phase.devices:
                spoiled.setdefault(device, []).append((trial.task.check, broke))
    return [
        about_card(
            device,
            machine.node.gpus[device],
            _BUSY,
            "is used by another job, so checks on it could not finish",
            "warn",
            evidence=(f"{seen[0][0]}: {evidence.headline(seen[0][1])}",),
            checks=tuple(dict.fromkeys(check for check, _ in seen)),
        )
        for device, seen in sorted(spoiled.items())
    ]


def _explains(gpu: Gpu, trial: Trial, root: Breakdown) -> bool:
    cause = cause_of(root)
    if cause == _BUSY:
        return gpu.compute_mode == "exclusive"
    if cause != "out-of-memory" and not causes.of(cause).stall:
        return False
    if cause == "hang" and cards.occupants(gpu) and links.is_working(gpu):
        return True  # our kernels take turns with the job's
    return _may_be_shared(gpu) and ran_out_of_memory(trial.outcomes)


def _may_be_shared(gpu: Gpu) -> bool:
    """Returns False only for a card that NVML shows to be free of other jobs."""
    unknown = gpu.memory_used_mib is None or gpu.mig_enabled  # MIG shows its card's figures
    return bool(unknown or cards.occupants(gpu) or _lacks_room(gpu))


def _lacks_room(gpu: Gpu) -> bool:
    used, total = gpu.memory_used_mib, gpu.memory_total_mib
    return bool(used and total and total - used < _ROOM_MIB)
