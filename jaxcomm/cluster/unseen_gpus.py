"""Judges a node on which Ray has no GPU. Checks there could pass on virtual CPUs."""

from jaxcomm.core.report import Report
from jaxcomm.node.rules import driver
from jaxcomm.reports.merge import without_gpus

_ADVICE = (
    "Ray counts a node's GPUs once, when it starts. See that nvidia-smi lists them, and start Ray "
    "there again, without --num-gpus=0 or an empty CUDA_VISIBLE_DEVICES. If this is meant, leave "
    "the node out with --hosts, or pass --platform cpu."
)


def judge(inventory: Report, among_gpus: bool) -> Report | None:
    """The node's failing report, if it does have GPUs. `among_gpus`: Ray has some on others."""
    node = inventory.machine.node
    present = driver.gpus_present(node)
    # A container sees its host's PCI bus, also if it is a CPU worker that was given no GPU.
    given_none = node.host and node.host.in_container and node.driver.state == "absent"
    if among_gpus and given_none:
        return None
    if not present:
        hung = any(result.breakdowns and result.status == "fail" for result in inventory.results)
        return inventory if hung else None
    return without_gpus(inventory, f"Ray has no GPU here, although {present}", _ADVICE)
