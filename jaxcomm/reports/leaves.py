"""How far one kept leaf is from another, and in what way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jaxcomm.core.values import BUCKETS, KeptLeaf, unpacked

# In units of the noise, which is itself the furthest of several reruns.
_IN_ONE_BUCKET, _IN_ALL_BUCKETS = 5.0, 2.0
_FIT = 0.05  # of a change, that one factor may leave unexplained
_FEW_BUCKETS = BUCKETS // 4


@dataclass(frozen=True)
class LeafChange:
    """A change beyond the leaf's noise."""

    leaf: KeptLeaf  # the old one
    size: float  # against the leaf's own
    how: str  # ends a sentence that starts with its name
    is_plain: bool = False  # such as by one factor, which no build-up of rounding gives


def change_of(old: KeptLeaf, new: KeptLeaf) -> LeafChange | None:
    """The old noise counts, as that of a wrong result may be of any size."""
    if old.shape != new.shape:
        shapes = (f"[{leaf.shape.replace('x', ', ')}]" for leaf in (old, new))
        return LeafChange(old, 1.0, f"changed its shape from {' to '.join(shapes)}", True)
    if old.digest == new.digest:
        return None
    if old.not_finite != new.not_finite:
        counts = f"{new.not_finite or 'none'}, and were {old.not_finite or 'none'}"
        return LeafChange(old, 1.0, f"has other NaN or infinite elements: they are {counts}", True)
    before, after = unpacked(old.sketch, old.norm), unpacked(new.sketch, new.norm)
    if len(before) != len(after):
        return LeafChange(old, 1.0, f"changed its type from {old.dtype} to {new.dtype}")
    gaps = [b - a for a, b in zip(before, after, strict=True)]
    noise = unpacked(old.noise, old.norm) or [0.0] * len(gaps)
    is_whole = math.prod(int(n or 1) for n in old.shape.split("x")) <= len(gaps)
    # A rare jump, as at a ReLU's kink, may fall into another bucket than it did in the reruns.
    least = 0.0 if is_whole else math.hypot(*noise) / math.sqrt(len(noise))
    beyond = [n for n, gap in enumerate(gaps) if abs(gap) > _IN_ONE_BUCKET * max(noise[n], least)]
    all_over = len(gaps) == BUCKETS and math.hypot(*gaps) > _IN_ALL_BUCKETS * math.hypot(*noise)
    if old.noise and not (beyond or all_over):
        return None
    size = math.hypot(*gaps) / (math.hypot(*before) or math.hypot(*after) or 1.0)
    if len(gaps) == 1 and gaps[0]:
        return LeafChange(old, size, f"went from {before[0]:.7g} to {after[0]:.7g}")
    if factor := _factor(before, after, gaps):
        return LeafChange(old, size, factor, size > _FIT and len(gaps) > _FEW_BUCKETS)
    how = f"changed by {_percent(size)}" if size else "changed a little"
    if is_whole and beyond:
        worst = max(beyond, key=lambda n: abs(gaps[n]))
        how = f"changed in {len(beyond)} of {len(gaps)} elements; element {worst} went from "
        how += f"{before[worst]:.7g} to {after[worst]:.7g}"
    elif 0 < len(beyond) <= _FEW_BUCKETS and _rest(gaps, beyond) <= _FIT * math.hypot(*gaps):
        how = f"changed in a few elements, by about {max(map(abs, gaps)):.2g}"
    elif abs(new.norm - old.norm) <= 1e-3 * size**2 * old.norm:
        how += " and kept its norm: its order or its signs differ"
    return LeafChange(old, size, how)


def _factor(before: Sequence[float], after: Sequence[float], gaps: Sequence[float]) -> str:
    unit = math.hypot(*before)
    if not unit or not any(after):
        return "is all zeros" if unit else "was all zeros, and is not" if any(after) else ""
    factor = sum(a / unit * b for a, b in zip(before, after, strict=True)) / unit
    if math.dist([factor * a for a in before], after) >= _FIT * math.hypot(*gaps):
        return ""
    if math.isclose(factor, -1, rel_tol=_FIT):
        return "has the opposite sign"
    return f"is {factor:.{6 if abs(factor - 1) < 0.01 else 3}g} times what it was"


def _rest(gaps: Sequence[float], without: Sequence[int]) -> float:
    return math.hypot(*(gap for n, gap in enumerate(gaps) if n not in without))


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"
