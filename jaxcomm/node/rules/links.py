"""host.links: what lies between the cards."""

from collections.abc import Iterator

from jaxcomm.core.causes import finding
from jaxcomm.core.naming import about_card, name_card
from jaxcomm.core.node import Gpu, Node, PciGpu
from jaxcomm.core.report import Finding
from jaxcomm.core.text import some

# An idle card may narrow its PCIe link to save power, so only a working one is judged.
_WORKING_PERCENT = 30


def vet(node: Node) -> Iterator[Finding]:
    yield from _fabric(node)
    for position, gpu in enumerate(node.gpus):
        if is_narrow(gpu) and is_working(gpu):
            problem = f"works on {gpu.pcie_width} of its {gpu.pcie_width_max} PCIe lanes"
            yield about_card(position, gpu, "pcie-degraded", problem, "warn")
        if gpu.fabric_problems:
            problem = f"has {' and '.join(gpu.fabric_problems)} in the NVLink fabric"
            yield about_card(position, gpu, "nvlink-error", problem, "warn")
        up, most = (
            gpu.nvlinks_up or 0,
            max(g.nvlinks_up or 0 for g in node.gpus if g.name == gpu.name),
        )
        # A PCIe card without a bridge has all its NVLinks down, and is healthy.
        on_switch = gpu.fabric == "complete" or any(
            g.nvswitch for g in node.gpus if g.name == gpu.name
        )
        if gpu.nvlinks_down and not gpu.mig_enabled and (0 < up < most or (on_switch and not up)):
            problem = f"has {up} of its {up + gpu.nvlinks_down} NVLinks up"
            yield about_card(position, gpu, "nvlink-error", problem, "warn")
    cards = with_pcie_peers(node)
    if bridges := [f"{bridge} (above {c.address})" for c in cards for bridge in c.acs_redirecting]:
        summary = "ACS diverts traffic between GPUs through the CPU, which can slow or hang NCCL"
        yield finding("acs-enabled", summary, "warn", evidence=(f"bridges: {some(bridges)}",))
    if translated := [card.address for card in cards if card.iommu == "translating"]:
        summary = "the IOMMU translates the GPUs' addresses, which can corrupt copies between them"
        yield finding("iommu-enabled", summary, "warn", evidence=(f"GPUs: {some(translated)}",))


def is_narrow(gpu: Gpu) -> bool:
    return bool(gpu.pcie_width and gpu.pcie_width_max and gpu.pcie_width < gpu.pcie_width_max)


def is_working(gpu: Gpu) -> bool:
    return (gpu.utilization or 0) >= _WORKING_PERCENT


def with_pcie_peers(node: Node) -> list[PciGpu]:
    """The cards that may talk to a peer over PCIe. A virtual machine needs ACS and the IOMMU."""
    if node.host is None or node.host.in_virtual_machine:
        return []
    over_pcie = [pair for pair in node.pairs if pair.p2p is not False and not pair.nvlink]
    indices = {index for pair in over_pcie for index in pair.indices}
    addresses = {gpu.pci_address for gpu in node.gpus if gpu.index in indices}
    return [card for card in node.host.pci_gpus if card.address in addresses]


def _fabric(node: Node) -> Iterator[Finding]:
    waiting = [gpu for gpu in node.gpus if gpu.fabric not in (None, "complete")]
    evidence = [f"{name_card(gpu)}: fabric registration is {gpu.fabric}" for gpu in waiting]
    if "SYSTEM_NOT_READY" in (node.driver.cuda_error or ""):
        evidence.insert(0, f"cuInit: {node.driver.cuda_error}")
    if evidence:
        summary = "the NVSwitch fabric is not ready"
        works = node.driver.cuda_works
        yield finding(
            "fabric-manager", summary, "warn" if works else "fail", evidence=tuple(evidence)
        )
