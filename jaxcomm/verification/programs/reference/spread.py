"""How far values are from each other, element by element."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np

from jaxcomm.models.problem import Array

_AT_ONCE = 1 << 16  # elements, which stay in the processor's cache
_SAMPLE = 1 << 16


class Spread:
    """The furthest that each element of each leaf has moved from `values`, over some reruns."""

    def __init__(self, values: Sequence[Array]) -> None:
        self.leaves = [np.zeros(v.shape, np.float32 if _is_narrow(v) else float) for v in values]
        # Marks, by leaf, the elements that overflowed in a rerun and so have no finite distance.
        self.overflows: dict[int, Array] = {}

    @classmethod
    def over(cls, reruns: Iterable[list[Array]], values: Sequence[Array]) -> "Spread":
        spread = cls(values)
        for outputs in reruns:
            spread.add(outputs, values)
        return spread

    def add(self, outputs: list[Array], values: Sequence[Array]) -> None:
        """Adds one rerun, and empties `outputs` to free their memory for the next."""
        for leaf, (furthest, value) in enumerate(zip(self.leaves, values, strict=True)):
            flat, moved, right = furthest.reshape(-1), np.ravel(outputs[leaf]), np.ravel(value)
            largest = np.finfo(flat.dtype).max
            for start in range(0, flat.size, _AT_ONCE):
                part = slice(start, start + _AT_ONCE)
                off = distance(moved[part], right[part])
                if not off.max() <= largest:
                    unbounded = off > largest
                    marks = self.overflows.setdefault(leaf, np.zeros(value.shape, bool))
                    marks.reshape(-1)[part] |= unbounded
                    off = np.where(unbounded, 0, off)
                np.maximum(flat[part], off, out=flat[part])
        outputs.clear()


def is_inexact(values: Array) -> bool:
    return bool(jax.numpy.issubdtype(values.dtype, jax.numpy.inexact))


def _is_narrow(values: Array) -> bool:
    return values.dtype.itemsize <= 4 and is_inexact(values)


def as_number(values: Array) -> Array:
    """Converts real values to float64 so that NumPy can compute with them."""
    return values if values.dtype.kind == "c" else values.astype(np.float64)


def sizes(values: Array) -> Array:
    """Returns absolute values, with zero where an element is not finite."""
    found = np.asarray(np.abs(as_number(values)))
    found[~np.isfinite(found)] = 0
    return found


def median_share(parts: Array, values: Array) -> float:
    """Returns the median of `parts / abs(values)` over finite non-zero elements, or a sample."""
    counted = np.flatnonzero((values != 0) & np.isfinite(values))
    if counted.size > _SAMPLE:
        counted = np.random.default_rng(0).choice(counted, _SAMPLE)
    shares = np.ravel(parts)[counted] / sizes(np.ravel(values)[counted])
    return float(np.median(shares)) if shares.size else 0.0


def distance(values: Array, right: Array) -> Array:
    """Returns the absolute differences, which are infinite where only one side is NaN."""
    if not is_inexact(right):
        gap = np.abs(as_number(values) - as_number(right))
        return np.where(values == right, 0, np.maximum(gap, 1))
    with np.errstate(all="ignore"):
        if max(values.dtype.itemsize, right.dtype.itemsize) <= 4:  # several times as quick
            gap = np.abs(np.asarray(values, np.float32) - np.asarray(right, np.float32))
            if gap.max(initial=0) < np.inf:
                return np.asarray(gap)
        values, right = as_number(values), as_number(right)
        gap = np.nan_to_num(np.abs(values - right), nan=np.inf, posinf=np.inf)
    return np.where((values == right) | (np.isnan(values) & np.isnan(right)), 0, gap)
