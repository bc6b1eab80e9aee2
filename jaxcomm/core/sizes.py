"""Numbers of bytes, as people write them."""

import re

_UNITS = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10, "": 1}


def parse_size(text: str) -> int | None:
    """Of a text such as 512K, 1.5M or 8MiB."""
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([KMG]?)(?:I?B)?", text.upper())
    return int(float(match[1]) * _UNITS[match[2]]) if match else None


def size_text(size: int) -> str:
    """The shortest text that `parse_size` reads back exactly."""
    return next(f"{size // factor}{unit}" for unit, factor in _UNITS.items() if not size % factor)
