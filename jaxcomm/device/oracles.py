"""The ways to judge values: exact, bitwise, calibrated, and replica against replica.

docs/method.md derives the bounds of the calibrated one, in units of the type's epsilon.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcomm.core.events import Mismatch
from jaxcomm.core.replicas import NONE, Leeway
from jaxcomm.device.payloads import POISON
from jaxcomm.device.shards import HostShard, ShardsByLeaf
from jaxcomm.models.problem import Array

Expected = Mapping[str, Array]
# Says where wrong values came from, given the leaf's name and those values, or returns "".
OriginFinder = Callable[[str, HostShard, Array], str]
_MANTISSA_BITS = {"float32": 23, "bfloat16": 7, "float16": 10}
# The most that one healthy device may be off. Float32 products also accumulate in float32, over
# hundreds of terms; half-precision products accumulate in float32 and round once.
_CEILING_EPSILONS = {"float32": 64, "bfloat16": 6, "float16": 6}
_SINGLE_DEVICE_MULTIPLE = 4
STALE = "stale: these are the values of the round before"
_SAMPLE = 64
# Fewer values could match by coincidence.
_FEWEST_TO_TRACE = 4


def exact(
    got: ShardsByLeaf, want: Expected, trace: OriginFinder | None = None
) -> tuple[Mismatch, ...]:
    """Compares by value. A zero's sign is ignored, as it may depend on the order of a sum."""
    return _judge(got, want, lambda _, shard, right: shard.values != right, trace)


def bitwise(
    got: ShardsByLeaf, want: Expected, trace: OriginFinder | None = None
) -> tuple[Mismatch, ...]:
    return _judge(got, want, lambda _, shard, right: _bits(shard.values) != _bits(right), trace)


def within(got: ShardsByLeaf, want: Expected, bound: float) -> tuple[Mismatch, ...]:
    """Finds elements that are off by more than `bound` times their leaf's largest magnitude."""
    allowed = {name: bound * np.abs(values).max() for name, values in want.items()}
    return _judge(got, want, lambda name, s, right: ~(abs(s.values - right) <= allowed[name]))


def marked(
    name: str, shards: Sequence[HostShard], right: Any, marks: Sequence[Array]
) -> tuple[Mismatch, ...]:
    """Describes the elements of each shard that the caller has found wrong."""
    pairs = ((shard, wrong) for shard, wrong in zip(shards, marks, strict=True) if wrong.any())
    return first_of_each_device(
        [_mismatch(name, x, np.asarray(right[x.index]), at) for x, at in pairs]
    )


def relative_error(got: ShardsByLeaf, want: Expected) -> float:
    """Returns the smallest bound that `within` would accept, or infinity if there is a NaN."""
    errors = [
        np.abs(shard.values - right).max() / np.abs(want[name]).max()
        for name, shard, right in _paired(got, want)
    ]
    worst = float(np.max(errors))
    return worst if math.isfinite(worst) else math.inf


def replicas(got: ShardsByLeaf, leeway: Leeway = NONE) -> tuple[Mismatch, ...]:
    """Finds replicas of a shard that differ from the majority. In a tie, all count as wrong."""
    found = []
    for name, shards in got.items():
        by_shard: dict[tuple[int, ...], list[list[HostShard]]] = defaultdict(list)
        for shard in shards:
            camps = by_shard[shard.origin]
            if alike := next((c for c in camps if agree(shard.values, c[0].values, leeway)), None):
                alike.append(shard)
            else:
                camps.append([shard])
        for camps in (sorted(each, key=len, reverse=True) for each in by_shard.values()):
            for camp in camps:
                rival = next((other for other in camps if other is not camp), None)
                if rival and len(rival) >= len(camp):
                    right = rival[0].values
                    wrong = _bits(camp[0].values) != _bits(right)
                    found += [_mismatch(name, shard, right, wrong) for shard in camp]
    return first_of_each_device(found)


@np.errstate(all="ignore")
def agree(values: Array, other: Array, leeway: Leeway) -> bool:
    """Tells whether two replicas agree."""
    if values.tobytes() == other.tobytes():
        return True
    if leeway == NONE or not jnp.issubdtype(values.dtype, jnp.inexact):
        return False
    a, b = (np.ravel(x).astype(complex if x.dtype.kind == "c" else float) for x in (values, other))
    gap = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, abs(a - b))
    size = np.nan_to_num(abs(b), posinf=0)
    overall, anywhere = np.linalg.norm(gap) / np.linalg.norm(size), gap.max() / size.max()
    return not gap.any() or leeway.allows(float(overall), float(anywhere))


def _paired(got: ShardsByLeaf, want: Expected) -> Iterator[tuple[str, HostShard, Array]]:
    if not got or got.keys() != want.keys() or not all(got.values()):
        raise ValueError(f"cannot compare leaves {sorted(got)} with {sorted(want)}")
    for name, shards in got.items():
        for shard in shards:
            right = np.asarray(np.asarray(want[name])[shard.index])
            if right.shape != shard.values.shape or not right.size:
                raise ValueError(f"{name}: got shape {shard.values.shape}, want {right.shape}")
            yield name, shard, right


def _judge(
    got: ShardsByLeaf,
    want: Expected,
    find_wrong: Callable[[str, HostShard, Array], Array],
    trace: OriginFinder | None = None,
) -> tuple[Mismatch, ...]:
    found = []
    for name, shard, right in _paired(got, want):
        wrong = np.asarray(find_wrong(name, shard, right))
        if wrong.any():
            mismatch = _mismatch(name, shard, right, wrong)
            if trace and not mismatch.pattern:
                mismatch = replace(mismatch, pattern=trace(name, shard, wrong))
            found.append(mismatch)
    return first_of_each_device(found)


def first_of_each_device(found: list[Mismatch]) -> tuple[Mismatch, ...]:
    by_device = defaultdict(list)
    for mismatch in found:
        by_device[mismatch.device].append(mismatch)
    return tuple(replace(first, other_leaves=len(others)) for first, *others in by_device.values())


@np.errstate(invalid="ignore")
def _mismatch(name: str, shard: HostShard, right: Array, wrong: Array) -> Mismatch:
    values = shard.values
    distance = np.nan_to_num(
        np.abs(values.astype("D" if values.dtype.kind == "c" else "d") - right), nan=np.inf
    )
    worst = np.unravel_index(np.argmax(np.where(wrong, distance, -1.0)), values.shape)
    return Mismatch(
        leaf=name,
        device=shard.device,
        wrong=int(wrong.sum()),
        total=values.size,
        index=tuple(int(i + start) for i, start in zip(worst, shard.origin, strict=True)),
        got=_show(values[worst]),
        want=_show(right[worst]),
        pattern=shard.flaw or _pattern(values[wrong], right[wrong].astype(values.dtype)),
        shard=shard.label,
    )


def _pattern(values: Array, right: Array) -> str:
    flipped = _bits(values) ^ _bits(right)
    if np.all(_bits(values) == POISON):
        return "never written"
    if not _bits(values).any():
        return "zeros"
    if values.dtype.kind == "f" and np.isnan(values).all():
        return "NaN"
    if values.size == 1 and int(flipped[0]).bit_count() == 1:
        return f"bit {int(flipped[0]).bit_length() - 1} flipped"
    return ""


def _bits(values: Array) -> Array:
    if values.itemsize == 16:  # no integer is as wide as a complex128
        return _bits(np.asarray(values.real)) ^ (_bits(np.asarray(values.imag)) * np.uint64(3))
    return values.view(f"u{values.itemsize}")


def _show(value: np.generic) -> str:
    return f"{value.item():#010x}" if value.dtype.kind == "u" else f"{value.item():.9g}"


def single_device_bound(dtype: str) -> float:
    return _CEILING_EPSILONS[dtype] * _epsilon(dtype)


def sharded_bound(dtype: str, single_device_error: float, devices: int) -> float:
    """Returns a multiple of one device's error, plus room for ring sums that round at each hop.

    The ceiling keeps a bad reference device from widening the bound.
    """
    measured = min(_SINGLE_DEVICE_MULTIPLE * single_device_error, single_device_bound(dtype))
    return measured + 2 * math.sqrt(devices) * _epsilon(dtype)


def _epsilon(dtype: str) -> float:
    return 2.0 ** -_MANTISSA_BITS[dtype]


def origin_finder(want: Expected, lookalikes: Mapping[str, Expected] | None = None) -> OriginFinder:
    """Builds an OriginFinder. `lookalikes` maps a fault's description to the values it gives."""

    def trace(leaf: str, shard: HostShard, wrong: Array) -> str:
        values = shard.values[wrong][:_SAMPLE]
        if values.size < _FEWEST_TO_TRACE:
            return ""
        for description, alike in (lookalikes or {}).items():
            if np.array_equal(values, alike[leaf][shard.index][wrong][:_SAMPLE]):
                return description
        # Only payloads that use all bits are rare enough to be recognised elsewhere.
        if values.dtype.kind == "u" and all(np.any(want[leaf] == each) for each in values):
            return "misrouted: these values belong at another position"
        return ""

    return trace
