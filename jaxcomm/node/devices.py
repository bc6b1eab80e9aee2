"""Matches JAX's devices with the node's cards, and judges whether JAX has all that it should."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from jaxcomm.core.causes import finding
from jaxcomm.core.events import Backend, Device
from jaxcomm.core.mixed_gpus import capability_groups, like_groups
from jaxcomm.core.naming import about_card
from jaxcomm.core.node import Gpu, Machine, Node
from jaxcomm.core.report import Finding
from jaxcomm.core.text import clip, count
from jaxcomm.core.topology import Topology
from jaxcomm.engine import worker_logs
from jaxcomm.node import other_jobs
from jaxcomm.node.rules import driver

_DROPPED_ADVICE = (
    "A job here would go on with one GPU fewer. Look for Xid errors in dmesg, and reset the card "
    "(nvidia-smi -r). Until it works, leave it out with CUDA_VISIBLE_DEVICES."
)


@dataclass(frozen=True)
class Requirements:
    """What the user has asked of the devices, by --platform, --expect-gpus and --no-diagnose."""

    platform: str
    gpus: int | None
    needs_cuda: bool = False  # no other accelerator will do
    needs_room: bool = False  # a card that another job has nearly filled is left out
    diagnose: bool = False  # if JAX hangs as it starts, each card is tried alone

    @property
    def cpu_only(self) -> bool:
        return self.platform == "cpu"


def machine_of(node: Node, backend: Backend | None, mask: str | None = None) -> Machine:
    """A GPU that XLA has dropped stays among the devices, so that the others keep their numbers."""
    if backend is None:
        return Machine(node=node, mask=mask)
    machine = Machine(backend.platform, backend.devices, node, backend.versions, mask=mask)
    if not backend.platform.has_cards:
        return machine
    dropped = (node.gpus[position] for position in _dropped(node, backend))
    added = [Device(gpu.name, gpu.ordinal or 0, capability=gpu.capability) for gpu in dropped]
    devices = sorted([*backend.devices, *added], key=lambda device: device.ordinal)
    if node.nccl and backend.nccl:
        machine = replace(machine, node=replace(node, nccl=replace(node.nccl, xla=backend.nccl)))
    unusable = tuple(n for n, device in enumerate(devices) if device in added)
    return replace(limited_to(machine, devices), unusable=unusable)


def limited_to(machine: Machine, devices: list[Device]) -> Machine:
    """Restricts the machine to these devices. Their cards, matched by ordinal, come first."""
    known = {gpu.ordinal: gpu for gpu in machine.node.gpus}
    used = [known.get(d.ordinal) or Gpu(d.model, ordinal=d.ordinal) for d in devices]
    gpus = (*used, *(gpu for gpu in machine.node.gpus if gpu not in used))
    named = tuple(
        replace(device, uuid=card.uuid, pci_address=card.pci_address)
        for device, card in zip(devices, used, strict=True)
    )
    return replace(machine, devices=named, node=replace(machine.node, gpus=gpus), unusable=())


def less_lost_cards(machine: Machine, findings: Iterable[Finding]) -> Machine:
    """Marks lost cards unusable: JAX may still list one, and no advised mask may include it."""
    lost = {device for found in findings if found.cause == "gpu-lost" for device in found.devices}
    return replace(machine, unusable=tuple(sorted({*machine.unusable, *lost})))


def less_filled_cards(machine: Machine) -> Machine:
    cards = machine.node.gpus[: len(machine.devices)] if machine.platform.has_cards else ()
    filled = {position for position, gpu in enumerate(cards) if other_jobs.is_filled(gpu)}
    return replace(machine, unusable=tuple(sorted({*machine.unusable, *filled})))


def uuids_of(machine: Machine) -> tuple[str, ...]:
    """Returns the UUID of each device, or none unless both CUDA and NVML know them all."""
    cards = machine.node.gpus[: len(machine.devices)] if machine.platform.has_cards else ()
    uuids = tuple(gpu.uuid for gpu in cards if gpu.uuid and gpu.index is not None)
    return uuids if machine.node.driver.cuda_works and len(uuids) == len(cards) else ()


def topology_of(machine: Machine) -> Topology:
    """Returns the topology of the devices that JAX can use."""
    usable = tuple(n for n in range(len(machine.devices)) if n not in machine.unusable)
    models, capabilities = like_groups(machine.models), capability_groups(machine.models)
    return Topology(usable, machine.platform, models=models, capabilities=capabilities)


def _dropped(node: Node, backend: Backend) -> list[int]:
    """Returns the GPUs that XLA left out, as it does when it cannot create a context on one."""
    if not backend.platform.has_cards:
        return []
    used = {device.ordinal for device in backend.devices}
    return [
        position
        for position, gpu in enumerate(node.gpus)
        if gpu.ordinal not in (None, *used) and not gpu.mig_enabled
    ]


def _filled(node: Node, backend: Backend) -> list[int]:
    """Returns the GPUs that JAX has, but on which another job leaves no room for the checks."""
    used = {device.ordinal for device in backend.devices if backend.platform.has_cards}
    return [
        n for n, gpu in enumerate(node.gpus) if gpu.ordinal in used and other_jobs.is_filled(gpu)
    ]


def vet(
    node: Node, backend: Backend, log: str, needs: Requirements, cpu_wanted: bool
) -> Iterator[Finding]:
    """Yields the findings of host.devices. `log` is the log of JAX's start."""
    gpus = len(backend.devices) if backend.name == "gpu" else 0
    present = driver.gpus_present(node)
    sees = f"JAX sees {count(gpus, 'GPU')}"
    dropped = [position for position in _dropped(node, backend) if not node.gpus[position].lost]
    yield from (_of_dropped_gpu(position, node.gpus[position], log) for position in dropped)
    for position in _filled(node, backend) if needs.needs_room else ():
        problem = "is nearly filled by another job, so it is not tested"
        yield about_card(position, node.gpus[position], "gpu-busy", problem, "warn")
    if not gpus and present and not cpu_wanted:
        reasons = (_why_on_cpu(node, backend, log), *driver.container_hint(node))
        yield finding("cpu-fallback", f"JAX runs on the CPU, although {present}", evidence=reasons)
        if len(node.gpus) < (needs.gpus or 0):
            shown = f"{count(len(node.gpus), 'GPU')} can be seen"
            yield finding("missing-gpu", f"{shown}, against --expect-gpus {needs.gpus}")
    elif gpus + len(dropped) < max(needs.gpus or 0, needs.platform == "gpu"):
        wanted = f"against --expect-gpus {needs.gpus}" if needs.gpus else "but this run needs one"
        reasons = () if gpus else (_why_on_cpu(node, backend, log),)
        yield finding("missing-gpu", f"{sees}, {wanted}", evidence=reasons)
    elif needs.gpus is not None and gpus > needs.gpus:
        yield finding("extra-gpu", f"{sees}, against --expect-gpus {needs.gpus}", "warn")


def _of_dropped_gpu(position: int, gpu: Gpu, log: str) -> Finding:
    reason = worker_logs.why_dropped(log, gpu.ordinal or 0)
    said = (f"XLA says: {clip(reason, 400)}",) if reason else ()
    if other_jobs.is_held(gpu, reason):
        problem = "is held by another job, so JAX cannot use it"
        return about_card(position, gpu, "gpu-busy", problem, "warn", evidence=said)
    problem = "is shown by CUDA, but JAX cannot use it"
    found = about_card(position, gpu, "missing-gpu", problem, "fail", evidence=said)
    return replace(found, advice=_DROPPED_ADVICE)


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
