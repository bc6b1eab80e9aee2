"""host.driver: the NVIDIA driver, and whether it fits the cards and the CUDA packages."""

from collections.abc import Iterator

from jaxcomm.core.causes import finding
from jaxcomm.core.naming import about_card
from jaxcomm.core.node import Node
from jaxcomm.core.report import Finding, Severity
from jaxcomm.core.text import count, some

# By major version of CUDA: the oldest driver and compute capability that JAX supports.
_OLDEST_DRIVER = {12: 525, 13: 580}
_OLDEST_CAPABILITY = {12: (5, 2), 13: (7, 5)}


def gpus_present(node: Node) -> str | None:
    """Returns any evidence of GPUs, so that a dead driver is never taken for their absence."""
    if node.driver.cards or node.gpus:
        return f"the driver shows {count(node.driver.cards or len(node.gpus), 'GPU')}"
    if node.host and (cards := node.host.pci_gpus):
        places = (f"{card.address}, driver {card.driver or 'none'}" for card in cards)
        return f"the PCI bus has {count(len(cards), 'NVIDIA GPU')} ({some(places, 2)})"
    if node.driver.state in ("mismatch", "broken"):
        return "an NVIDIA driver is installed"
    return None


def container_hint(node: Node) -> tuple[str, ...]:
    """A container sees the host's PCI bus, whether or not it was given the GPUs."""
    if node.driver.cards or not node.host:
        return ()
    where = (
        "this is a container, and it" if node.host.in_container else "if this is a container, it"
    )
    return (f"{where} may have been started without its GPUs (docker run --gpus all)",)


def vet(node: Node) -> Iterator[Finding]:
    driver = node.driver
    cuda_error = driver.cuda_error or ""
    if driver.state == "mismatch" or "MISMATCH" in cuda_error:
        summary = "the NVIDIA kernel module and its libraries are of different versions"
        yield finding("driver-library-mismatch", summary, evidence=(driver.error or cuda_error,))
    elif node.saved and driver.state == "broken":
        yield finding("driver-unavailable", f'nvidia-smi says "{driver.error}"')
    elif hides_all_on_purpose(node):
        return
    elif not driver.cards and not node.gpus and (present := gpus_present(node)):
        evidence = (f"NVML: {driver.error or 'no GPU'}", *container_hint(node))
        severity: Severity = "warn" if driver.state == "unknown" else "fail"
        summary = f"{present}, but NVML shows none"
        yield finding("driver-unavailable", summary, severity, evidence=evidence)
    elif entry := driver.bad_mask_entry:
        summary = f"{entry!r} in CUDA_VISIBLE_DEVICES names no GPU, or one that came before"
        visible = sum(gpu.ordinal is not None for gpu in node.gpus)
        left = f"{visible} of {count(driver.cards or 0, 'GPU')} stay visible"
        severity = "fail" if cuda_error else "warn"
        yield finding("invalid-device-ordinal", summary, severity, evidence=(left,))
    elif not node.gpus:
        yield finding("driver-unavailable", f"{gpus_present(node)}, and denies access to all")
    elif cuda_error and "SYSTEM_NOT_READY" not in cuda_error:
        yield finding("driver-unavailable", f"CUDA does not start: {cuda_error}")
    if node.gpus:
        yield from _fit_with_cuda(node)


def hides_all_on_purpose(node: Node) -> bool:
    mask = node.host.device_mask if node.host else None
    return mask is not None and mask.strip().lower() in ("", "-1", "none", "void", "nodevfiles")


def _fit_with_cuda(node: Node) -> Iterator[Finding]:
    packages = node.host.packages if node.host else {}
    installed = [major for major in _OLDEST_DRIVER if f"jax-cuda{major}-plugin" in packages]
    major = min(installed or _OLDEST_DRIVER)
    # Without a plugin we cannot know what will run: a container may bring compatibility libraries.
    severity: Severity = "fail" if installed else "warn"
    client = f"jax-cuda{major}-plugin" if installed else "JAX"
    release = (node.driver.version or "").partition(".")[0]
    if node.driver.cuda_version:
        too_old = node.driver.cuda_version[0] < major
    else:
        too_old = release.isdecimal() and int(release[:9]) < _OLDEST_DRIVER[major]
    if too_old:
        needs = f"{client} needs {_OLDEST_DRIVER[major]} or later, for CUDA {major}"
        yield finding("driver-too-old", f"the driver is {node.driver.version}; {needs}", severity)
    for position, gpu in enumerate(node.gpus):
        if gpu.capability and gpu.capability < (oldest := _OLDEST_CAPABILITY[major]):
            has, needs = (".".join(map(str, pair)) for pair in (gpu.capability, oldest))
            problem = f"has compute capability {has}; {client} needs {needs}"
            yield about_card(position, gpu, "unsupported-gpu-arch", problem, severity)
