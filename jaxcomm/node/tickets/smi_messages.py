"""Reads nvidia-smi's own error messages, which may appear in the middle of any output."""

import re
from dataclasses import dataclass

from jaxcomm.core.node import Driver, Gpu, pci_address
from jaxcomm.node.tickets.reading import without


def _pattern(words: str) -> re.Pattern[str]:
    """Compiles a pattern for a message that may be wrapped at any space."""
    return re.compile(words.replace(" ", r"\s{1,20}"), re.I)


_UNREACHABLE = _pattern(
    r"Unable to (?:determine|detect) the device handle for GPU\s?(?:(\d{1,3}): )?([\w:.*]{0,20}): "
    r"(Unknown Error|GPU is lost|Not Found|[^\n.|<]{1,80})"
    r"(?:\. Reboot the system to recover this GPU)?"
)
_DRIVER_FAILURE = _pattern(
    r"Failed to initialize NVML(?:: Driver/library version mismatch|[^.\n|]{0,200})"
    r"|NVIDIA-SMI (?:has failed|couldn't find libnvidia-ml\.so)[^.\n|]{0,200}"
)
_ADVICE = _pattern(
    r"Make sure that the latest NVIDIA driver is installed and running|NVML library version: [\d.]+"
)
_INFOROM = _pattern(r"(?:WARNING: )?infoROM is corrupted(?: at gpu [0-9a-fx:.]{1,20}\w)?")


@dataclass(frozen=True)
class Messages:
    lost: tuple[Gpu, ...]  # nvidia-smi names a lost card in a message, in place of its entry
    failure: Driver | None
    warnings: tuple[str, ...]


def read(text: str) -> tuple[Messages, str]:
    lost, failures, warnings, _ = found = [
        list(pattern.finditer(text))
        for pattern in (_UNREACHABLE, _DRIVER_FAILURE, _INFOROM, _ADVICE)
    ]
    gpus = {
        match[2].lower(): Gpu(
            index=int(match[1]) if match[1] else None,
            pci_address=pci_address(match[2]),
            lost=_words(match[3]),
        )
        for match in lost
    }
    failure = None
    if failures:
        words = max((_words(match[0]) for match in failures), key=lambda each: "mismatch" in each)
        failure = Driver("mismatch" if "mismatch" in words else "broken", words)
    lines = tuple(dict.fromkeys(_words(match[0]) for match in warnings))
    rest = without(text, (match.span() for matches in found for match in matches))
    return Messages(tuple(gpus.values()), failure, lines), rest


def _words(text: str) -> str:
    return " ".join(text.split())
