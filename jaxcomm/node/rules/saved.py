"""Rules for what only saved output shows: nvidia-smi's complaints, and gaps in the file."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxcomm.core.causes import finding
from jaxcomm.core.naming import about_card
from jaxcomm.core.node import Gpu, Node, SavedOutput, pci_address
from jaxcomm.core.report import Finding, Severity
from jaxcomm.core.text import clip, count, some
from jaxcomm.node.rules import cards

# Signs of a fault, or of a card, in a line that was not understood.
_TELLING = re.compile(
    r"ERR!|Unknown Error|GPU is lost|fallen off the bus|requires reset|No devices were found"
    r"|\bXid\b.{0,40}\d|RmInitAdapter failed|Unable to determine the"
    r"|(?i:uncorrect|double.bit)[\w .-]{0,40}[:=] ?[1-9]|(?:Occurred|Exceeded|Pending) ?: Yes"
    r"|<inactive>|Slowdown ?: Active|\(UUID: GPU|\dMiB ?/ ?\d+MiB|:\w\w:\w\w\.\d O(?:n|ff)\b"
)
_MOST_QUOTED = 5


def vet_cards(node: Node) -> Iterator[Finding]:
    if not (saved := node.saved):
        return
    for position, gpu in enumerate(node.gpus):
        if gpu.failed_readings and not gpu.lost:
            problem = f"gives an error in place of: {some(gpu.failed_readings)}"
            severity: Severity = "fail" if _has_stopped_answering(gpu) else "warn"
            yield about_card(position, gpu, "gpu-reading-failed", problem, severity)
    places = {gpu.pci_address: n for n, gpu in enumerate(node.gpus) if gpu.pci_address}
    for line in saved.warnings[:100]:
        place = places.get(pci_address(line.split()[-1]) or "")
        devices = () if place is None else (place,)
        yield finding("inforom-corrupted", f'nvidia-smi says "{line}"', "warn", devices=devices)
    yield from _count(node, saved)
    if telling := [line for line in saved.unread if _TELLING.search(line)]:
        summary = f"{count(len(telling), 'line')} that may matter could not be judged"
        yield finding("not-understood", summary, "warn", evidence=_quoted(telling))


def _has_stopped_answering(gpu: Gpu) -> bool:
    """A fan or a power sensor can fail on a card that computes well."""
    failed = " ".join(gpu.failed_readings).lower()
    is_vital = re.search(r"\b(?:product_)?name|ecc(?!.object)", failed)
    return bool(is_vital) or ("temp" in failed and bool(re.search("performance|pstate", failed)))


def _count(node: Node, saved: SavedOutput) -> Iterator[Finding]:
    attached, described = node.driver.cards, len(node.gpus)
    if attached is None or not described:
        return
    summary = f"nvidia-smi counts {count(attached, 'attached GPU')}, and the file has {described}"
    if described < attached and not saved.chosen:
        # A single card is what -i gives.
        if saved.whole and described > 1:
            yield finding("missing-gpu", summary)
        else:
            doubt = "the output may have been cut short, or limited with -i"
            yield finding("missing-gpu", summary, "warn", evidence=(doubt,))
    elif sum(not gpu.lost for gpu in node.gpus) > attached:
        advice = "Save the output of one node, at one time, in a file of its own."
        yield replace(finding("extra-gpu", summary, "warn"), advice=advice)


def vet_jax(node: Node) -> Iterator[Finding]:
    if node.saved and node.saved.jax_fell_back and node.gpus:
        summary = f"JAX runs on the CPU, although nvidia-smi shows {count(len(node.gpus), 'GPU')}"
        doubt = "the file does not show whether CUDA_VISIBLE_DEVICES asked for that"
        yield finding("cpu-fallback", summary, "warn", evidence=(doubt,))


def excused(found: Finding, node: Node) -> Finding:
    """Excuses a busy card if its one process may be jax.print_environment_info() itself."""
    if found.cause != "gpu-busy" or not (node.saved and node.saved.jax_gpus):
        return found
    gpu = node.gpus[found.devices[0]]
    names = [process.name or "" for process in gpu.processes or ()]
    if len(names) != 1 or "python" not in names[0] or cards.occupants(replace(gpu, processes=())):
        return found
    return replace(found, severity="info", evidence=("this may be the process that printed it",))


def unknowns(saved: SavedOutput) -> Iterator[str]:
    yield from saved.notes
    if saved.unread:
        more = len(saved.unread) - _MOST_QUOTED
        rest = f" and {count(more, 'more line')}" if more > 0 else ""
        yield f"Not understood, so not judged: {', '.join(_quoted(saved.unread))}{rest}."


def _quoted(lines: Sequence[str]) -> tuple[str, ...]:
    return tuple(f'"{clip(line, 120)}"' for line in lines[:_MOST_QUOTED])
