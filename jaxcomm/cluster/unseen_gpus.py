"""Judges a node on which Ray has no GPU. Checks there could pass on virtual CPUs."""

from dataclasses import replace

from jaxcomm.core import catalog
from jaxcomm.core.causes import finding
from jaxcomm.core.report import Report, Result
from jaxcomm.node.rules import driver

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
    summary = f"Ray has no GPU here, although {present}"
    failed = Result(catalog.DEVICES_FOUND, "fail", summary)
    found = replace(finding("missing-gpu", summary, checks=(failed.id,)), advice=_ADVICE)
    return replace(
        inventory,
        verdict="fail",
        summary=summary,
        results=(*inventory.results, failed),
        findings=(*inventory.findings, found),
    )
