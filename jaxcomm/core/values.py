"""What a report keeps of an array, so that a later run can be held against it."""

import base64
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from jaxcomm.core.wire import Event

BUCKETS = 32
KEPT_STEPS = 5  # calls of each program of a command
IN_FLOAT32 = " (in float32)"  # ends the names of the leaves of a half-precision program's twin


@dataclass(frozen=True)
class KeptLeaf(Event):
    """A sketch of an array: its elements, each times a fixed weight, summed into buckets.

    An array with no more elements than there are buckets is its own sketch.
    """

    name: str = ""
    dtype: str = ""
    shape: str = ""  # such as "8x16"
    digest: str = ""
    norm: float = 0.0  # of its finite elements; the sketch and the noise are in this unit
    sketch: str = ""
    noise: str = ""  # how far rounding moves each bucket; empty where no element may differ
    not_finite: str = ""  # such as "3 nan, 1 -inf"
    measured: bool = True  # otherwise the noise is a guess
    is_input: bool = False
    step: int = 0  # of a command: which call of the function
    order: int = 0  # and which of all its calls on several devices


def packed(numbers: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()


def unpacked(text: str, unit: float) -> list[float]:
    """Raises ValueError if the text is damaged."""
    data = base64.b64decode(text, validate=True)
    if len(data) % 4:
        raise ValueError("a sketch is cut short")
    return [number * (unit or 1.0) for (number,) in struct.iter_unpack("<f", data)]


def relative_gap(old: KeptLeaf, new: KeptLeaf) -> float:
    """Returns the distance between two sketches, as a share of the first array's norm."""
    before, after = unpacked(old.sketch, old.norm), unpacked(new.sketch, new.norm)
    return math.dist(before, after) / (old.norm or 1.0) if len(before) == len(after) else 1.0
