"""Tells what another job on a card has caused from what the card has. The former is no verdict."""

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
    """Checks would fail there for want of memory, or take what the job needs next."""
    return bool(cards.occupants(gpu)) and _lacks_room(gpu)


def is_held(gpu: Gpu, reason: str) -> bool:
    """`reason` is CUDA's, for making no context on the card."""
    if "DEVICE_UNAVAILABLE" in reason and gpu.compute_mode == "exclusive":
        return True
    return "OUT_OF_MEMORY" in reason and _may_be_shared(gpu)


def with_newcomers(node: Node, later: Node) -> Node:
    """With the cards that a job has filled since. Others may hold just a worker of our own."""
    filled = {gpu.uuid: gpu for gpu in later.gpus if gpu.uuid and _lacks_room(gpu)}
    gpus = (
        replace(gpu, memory_used_mib=now.memory_used_mib, processes=now.processes)
        if (now := filled.get(gpu.uuid or ""))
        else gpu
        for gpu in node.gpus
    )
    return replace(node, gpus=tuple(gpus))


def ran_out_of_memory(outcomes: Sequence[Outcome]) -> bool:
    """One device's want of memory can also end as a hang or an abort of those that wait for it."""
    return any(
        worker_logs.speaks_of_memory(f"{each.breakdown.detail}\n{each.breakdown.log}")
        for each in outcomes
        if each.breakdown
    )


def excused(trial: Trial, gpus: Mapping[int, Gpu]) -> Trial:
    """If another job accounts for its breakdown, it was just cut short. Wrong values still count.

    `gpus` are by device.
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
    """One for each card on which trials were excused."""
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
    """Only a card that NVML shows to be empty has no excuse for a want of memory."""
    unknown = gpu.memory_used_mib is None or gpu.mig_enabled  # a slice has its card's figures
    return bool(unknown or cards.occupants(gpu) or _lacks_room(gpu))


def _lacks_room(gpu: Gpu) -> bool:
    used, total = gpu.memory_used_mib, gpu.memory_total_mib
    return bool(used and total and total - used < _ROOM_MIB)
