"""Reduces an array to the sketch that a report keeps of it."""

import functools
import hashlib
import math
from collections import Counter
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcomm.core.values import BUCKETS, KeptLeaf, Variety, packed
from jaxcomm.models.problem import Array

# The elements are laid out in rows. Each has the product of its row's and its column's weight,
# and its column's bucket. Reports hold sketches, so none of this may ever change.
_COLUMNS = 4093
_ROWS_AT_ONCE = 256
_LEAST_EPSILONS = 4  # in single precision or wider; one in half precision
_LARGEST = 1e38
_SAMPLE = 4096


def kept(name: str, values: Array, noise: Any = 0.0, **more: Any) -> KeptLeaf:
    """Sketches an array for a report. `noise` says how far rounding moves each element."""
    rounds = bool(jnp.issubdtype(values.dtype, jnp.inexact))
    flat, spread = np.ravel(values), np.broadcast_to(noise, values.shape).reshape(-1)
    if values.dtype.kind == "c":
        flat, spread = flat.view(flat.real.dtype), np.repeat(spread, 2)
    least = _least_noise(values.dtype) if rounds else (0.0, 0.0)
    sums, squares, norm, not_finite = _sketch(flat, spread, *least)
    unit = norm or 1.0
    return KeptLeaf(
        name,
        str(values.dtype),
        "x".join(map(str, values.shape)),
        digest(values),
        norm,
        packed(_bounded(sums / unit)),
        packed(_bounded(np.sqrt(squares) / unit)) if rounds or spread.any() else "",
        not_finite,
        **more,
    )


def of_the_user(name: str, values: Array, noise: Any = 0.0, **more: Any) -> KeptLeaf:
    """Sketches an array that may be private. Its variety says how much of it may be saved."""
    return kept(name, values, noise, variety=variety(values), **more)


def variety(values: Array) -> Variety:
    flat = np.ravel(values)
    sample = np.ascontiguousarray(flat[:: flat.size // _SAMPLE | 1])
    distinct = len(np.unique(sample.view(f"V{sample.itemsize}")))
    # With more than 8 unknowns in each bucket, the sums do not give the elements.
    return "many" if distinct > 8 * BUCKETS else "some" if distinct >= 8 else "few"


def digest(values: Array) -> str:
    """Hashes the values. Integers hash the same whatever their width."""
    flat = np.ravel(values.astype(np.int64) if values.dtype.kind in "iub" else values)
    return hashlib.sha1(flat.view(np.uint8).data, usedforsecurity=False).hexdigest()[:16]


def _least_noise(dtype: Any) -> tuple[float, float]:
    """Returns the relative and absolute noise floors, given that sketches are in float32."""
    kind, single = jnp.finfo(dtype), np.finfo(np.float32)
    share = max(float(kind.eps), _LEAST_EPSILONS * float(single.eps))
    return share, max(float(kind.smallest_subnormal), float(single.tiny))


@np.errstate(all="ignore")
def _sketch(
    flat: Array, spread: Array, least_share: float, least: float
) -> tuple[Array, Array, float, str]:
    columns = min(flat.size, _COLUMNS)
    sums: Array = np.zeros(columns)
    squares: Array = np.zeros(columns)
    norm, not_finite = 0.0, Counter[str]()
    for start in range(0, flat.size, _ROWS_AT_ONCE * _COLUMNS):
        part = slice(start, start + _ROWS_AT_ONCE * _COLUMNS)
        values = flat[part].astype(np.float64)
        finite = np.isfinite(values)
        for kind, number in zip(*np.unique(values[~finite], return_counts=True), strict=True):
            not_finite[str(kind)] += int(number)
        values[~finite] = 0
        noise = np.maximum(spread[part], least_share * abs(values) + least)
        norm = math.hypot(norm, float(np.linalg.norm(values)))
        rows = start // _COLUMNS + np.arange(math.ceil(values.size / columns))
        weights = _weights(rows + _COLUMNS) if flat.size > _COLUMNS else np.ones(1)
        sums += weights @ _in_rows(values, columns)
        squares += weights**2 @ _in_rows(noise**2, columns)
    if flat.size > BUCKETS:
        weights, buckets = (each[:columns] for each in _of_columns())
        sums = np.bincount(buckets, weights * sums, BUCKETS)
        squares = np.bincount(buckets, weights**2 * squares, BUCKETS)
    tally = ", ".join(f"{number:,} {kind}" for kind, number in sorted(not_finite.items()))
    return sums, squares, min(norm, float(np.finfo(np.float64).max)), tally


def _in_rows(values: Array, columns: int) -> Array:
    missing = -values.size % columns
    return (np.pad(values, (0, missing)) if missing else values).reshape(-1, columns)


@functools.cache
def _of_columns() -> tuple[Array, Array]:
    """Returns each column's weight and bucket. Every BUCKETS columns fill each bucket once."""
    columns = np.arange(_COLUMNS)
    shifts = (_hashed(columns // BUCKETS) % np.uint64(BUCKETS)).astype(np.int64)
    return _weights(columns), (columns + shifts) % BUCKETS


def _weights(numbers: Array) -> Array:
    """Returns weights of either sign, 0.5 to 1.5 in size. NumPy's RNG could change over time."""
    uniform = (_hashed(numbers) >> np.uint64(11)) * 2.0**-52 - 1
    return np.asarray(uniform + np.copysign(0.5, uniform))


def _hashed(numbers: Array) -> Array:
    bits = numbers.astype(np.uint64) + np.uint64(1)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits = bits * np.uint64(factor)
        bits ^= bits >> np.uint64(29)
    return bits


def _bounded(numbers: Array) -> list[float]:
    return list(np.clip(np.nan_to_num(numbers), -_LARGEST, _LARGEST))
