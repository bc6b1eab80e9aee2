"""Small helpers for the words in findings and results."""

import re
import shlex
from collections.abc import Collection, Iterable

from jaxcomm.core.redaction import excerpt
from jaxcomm.core.redaction import is_secret as is_secret

_CONTROL = re.compile(
    "[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_UNITS = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10, "": 1}


def printable(line: str) -> str:
    """Escapes control characters, so that untrusted text cannot control a terminal."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], line)


def clip(text: str, limit: int = 300) -> str:
    """Shortens text. Secrets are masked first, as a truncated one could not be recognised later."""
    return text if len(text) <= limit else excerpt(text, 0, limit - 3)[: limit - 3] + "..."


def assignment(name: str, value: str) -> str:
    """Returns NAME=value, quoted for pasting into a shell."""
    return f"{shlex.quote(name)}={shlex.quote(value)}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(items: Iterable[str], most: int = 6) -> str:
    """Joins items with commas, ending in "and 3 more" if there are too many."""
    items = list(items)
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def name_devices(devices: Iterable[int]) -> str:
    """Returns a name such as "device 3" or "devices 0-2, 5"."""
    ordered = sorted(set(devices))
    runs: list[list[int]] = []
    for device in ordered:
        if runs and runs[-1][-1] == device - 1:
            runs[-1].append(device)
        else:
            runs.append([device])
    # "1-2" would read as a link, so only longer runs are abbreviated.
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"device{'' if len(ordered) == 1 else 's'} {', '.join(spans)}"


def name_links(links: Iterable[tuple[int, int]]) -> str:
    ordered = sorted(set(links))
    return f"link{'' if len(ordered) == 1 else 's'} {some((f'{a}-{b}' for a, b in ordered), 16)}"


def name_parts(parts: Collection[tuple[int, ...]]) -> str:
    """Names parts, each of which is one device, the two ends of a link, or a larger group."""
    devices = [device for part in parts if len(part) != 2 for device in part]
    links = [(part[0], part[1]) for part in parts if len(part) == 2]
    names = [name_devices(devices)] if devices else []
    names += [name_links(links)] if links else []
    return " and ".join(names)


def first_line(error: BaseException) -> str:
    return clip(f"{type(error).__name__}: {error}".strip().partition("\n")[0])


def parse_size(text: str) -> int | None:
    """Returns the bytes in a size such as 512K, 1.5M or 8MiB, or None if it is not a size."""
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([KMG]?)(?:I?B)?", text.upper())
    return int(float(match[1]) * _UNITS[match[2]]) if match else None


def size_text(size: int) -> str:
    """Writes the size in the largest unit that divides it, for `parse_size` to read back."""
    return next(f"{size // factor}{unit}" for unit, factor in _UNITS.items() if not size % factor)
