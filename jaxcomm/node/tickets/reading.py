"""What one output of nvidia-smi says, before it is joined with the others in its file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from jaxcomm.core.node import Driver, Gpu, GpuPair

Span = tuple[int, int]

SEVERAL_NODES = "it holds the output of several nodes; save each in a file of its own"
_COMMAND = re.compile(r"nvidia-smi(?:\.exe)? (.*)")
_CHOICE = re.compile(r"(?:^| )(?:-i ?|--id[= ])([\w:.,-]+)")


@dataclass(frozen=True)
class Reading:
    gpus: tuple[Gpu, ...] = ()  # with an index only where the output tells it
    driver: Driver = Driver()
    pairs: tuple[GpuPair, ...] = ()
    chosen: bool = False  # with -i, so the other cards are left out on purpose
    whole: bool = False  # its end is present, so the paste has lost no card
    open_ended: bool = False  # it is cut off, and does not count its cards
    doubtful: bool = False  # it may be someone's prose, so real output overrides it
    notes: tuple[str, ...] = ()


def with_choice(reading: Reading, before: str) -> Reading:
    """Applies any -i option of the nvidia-smi command in `before`, the preceding text."""
    commands = _COMMAND.findall(before)
    if not (commands and (choice := _CHOICE.search(commands[-1]))):
        return reading
    gpus, entries = reading.gpus, choice[1].split(",")
    if len(entries) == len(gpus) and all(re.fullmatch(r"\d{1,3}", entry) for entry in entries):
        numbered = zip(gpus, map(int, entries), strict=True)
        gpus = tuple(replace(gpu, index=n) if gpu.index is None else gpu for gpu, n in numbered)
    return replace(reading, gpus=gpus, chosen=True)


def samples_of(gpus: Iterable[Gpu]) -> list[tuple[Gpu, ...]]:
    """Splits the cards into samples: with --loop, or in a second paste, each card repeats."""
    samples: list[dict[object, Gpu]] = []
    for position, gpu in enumerate(gpus):
        identities = (gpu.index, gpu.pci_address, gpu.uuid, -1 - position)
        key = next(each for each in identities if each is not None)
        if not samples or key in samples[-1]:
            samples.append({})
        samples[-1][key] = gpu
    return [tuple(sample.values()) for sample in samples]


def without(text: str, spans: Iterable[Span]) -> str:
    """Removes the spans, leaving the rest for other parsers. A removed line leaves an empty one."""
    pieces, position = [], 0
    for start, end in sorted(spans):
        if end > position:
            start = max(start, position)
            in_a_line = text[start - 1 : start] not in "\n" and text[end : end + 1] not in "\n"
            pieces += [text[position:start], "\n" * (text.count("\n", start, end) or in_a_line)]
            position = end
    return "".join([*pieces, text[position:]])
