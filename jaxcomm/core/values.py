"""What a report keeps of an array, so that a later run can be compared with it."""

import base64
import math
import struct
from collections.abc import Sequence
from typing import Literal

from jaxcomm.core.wire import Event

BUCKETS = 32
KEPT_STEPS = 5  # how many calls are kept for each program of a user's command
IN_FLOAT32 = " (in float32)"  # suffix for leaves from a half-precision program's float32 rerun
# How many different values an array has: under 8, up to 256, or more.
Variety = Literal["", "few", "some", "many"]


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
    step: int = 0  # in a user's command: the call's number among those of its function
    order: int = 0  # and its number among all multi-device calls
    variety: Variety = ""  # given for the arrays of a user's program
    is_sealed: bool = False  # reduced for a saved report; see core.sealing


def packed(numbers: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()


def unpacked(text: str, unit: float) -> list[float]:
    """Decodes `packed` numbers and scales them by `unit`. Raises ValueError if damaged."""
    data = base64.b64decode(text, validate=True)
    if len(data) % 4:
        raise ValueError("a sketch is cut short")
    return [number * (unit or 1.0) for (number,) in struct.iter_unpack("<f", data)]


def relative_gap(old: KeptLeaf, new: KeptLeaf) -> float:
    """Returns the distance between two sketches, as a fraction of the first array's norm."""
    before, after = unpacked(old.sketch, old.norm), unpacked(new.sketch, new.norm)
    return math.dist(before, after) / (old.norm or 1.0) if len(before) == len(after) else 1.0
