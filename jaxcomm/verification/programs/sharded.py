"""Runs a program on its mesh, and compares every shard with the reference."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxcomm.core.events import Comparison, Note, Phase
from jaxcomm.core.task import Devices
from jaxcomm.core.wire import Emit
from jaxcomm.device import compat, oracles, proof
from jaxcomm.device.compat import internals
from jaxcomm.device.proof import collectives_in
from jaxcomm.device.shards import HostShard, digest_of
from jaxcomm.verification.programs.reference.spread import distance, is_inexact, sizes
from jaxcomm.verification.programs.reference.tolerance import Tolerance
from jaxcomm.verification.programs.tracing.program import Program


def lower(program: Program, emit: Emit) -> jax.stages.Lowered:
    emit(Phase("lay out the function", "trace"))
    return program.lower(program.placed())


def compile_(lowered: jax.stages.Lowered, emit: Emit, **options: Any) -> jax.stages.Compiled:
    emit(Phase("compile the sharded function", "compile"))
    return compat.compiled(lowered, **options)


def run(program: Program, compiled: jax.stages.Compiled, emit: Emit) -> list[Any]:
    placed = program.placed()
    emit(Phase("run the sharded function", "connect"))
    with program.layout.context():
        outputs: list[Any] = jax.block_until_ready(compiled(*placed))
    emit(Phase("judge the result", "host"))
    return outputs


def describe(mesh: Any, compiled: jax.stages.Compiled | None, emit: Emit) -> None:
    if mesh:
        emit(Note("mesh", dict(mesh.shape)))
    if compiled:
        emit(proof.facts_of("fn", compiled, collectives_in(compiled.as_text())))


def outputs_of(program: Program, emit: Emit) -> list[Any]:
    return run(program, compile_(lower(program, emit), emit), emit)


def compare(names: Sequence[str], tolerance: Tolerance, outputs: Sequence[Any]) -> list[Comparison]:
    """Returns a comparison for each non-empty leaf."""
    devices = devices_of(outputs)
    return [
        _compare_leaf(name, shards_of(array), leaf, tolerance, devices)
        for leaf, (name, array) in enumerate(zip(names, outputs, strict=True))
        if array.size
    ]


def wrong_leaves(
    names: Sequence[str], tolerance: Tolerance, outputs: Sequence[Any]
) -> list[Comparison]:
    return [each for each in compare(names, tolerance, outputs) if each.mismatches]


def unequal_replicas(names: Sequence[str], outputs: Sequence[Any]) -> str | None:
    """Returns the name of the first leaf whose replicas differ, or None."""
    leaves = zip(names, outputs, strict=True)
    return next((name for name, x in leaves if oracles.replicas({name: shards_of(x)})), None)


def devices_of(outputs: Sequence[Any]) -> Devices:
    return tuple(sorted({device for array in outputs for device in _holders(array)}))


def _holders(array: Any) -> Devices:
    if not isinstance(array, jax.Array):
        return (0,)
    return tuple(n for n, each in enumerate(jax.devices()) if each in array.sharding.device_set)


def shards_of(array: Any, read: Callable[[Any], Any] = np.asarray) -> list[HostShard]:
    """Reads an array's shards. A host array is the reference's, and counts as on device 0."""
    if not isinstance(array, jax.Array):
        return [HostShard(0, (slice(None),) * array.ndim, array)]
    everyone, shards = jax.devices(), []
    for shard in internals.valid_shards(array):
        # In older releases, the shards of a pmap's result lack the axis that it maps.
        dropped = tuple(n for n, part in enumerate(shard.index) if isinstance(part, int))
        index = tuple(slice(p, p + 1) if isinstance(p, int) else p for p in shard.index)
        values = np.expand_dims(np.asarray(read(shard.data)), dropped)
        index += (slice(None),) * (values.ndim - len(index))  # for the words of a key
        shards.append(_in_shape(HostShard(everyone.index(shard.device), index, values), array))
    return shards


def _in_shape(shard: HostShard, array: jax.Array) -> HostShard:
    """Flags a shard of the wrong shape, which a partitioner can make without JAX noticing."""
    shape = tuple(len(range(n)[part]) for part, n in zip(shard.index, array.shape, strict=False))
    if shard.values.shape[: len(shape)] == shape:
        return shard
    nonsense = np.full(shape, np.nan if is_inexact(shard.values) else -123).astype(array.dtype)
    flaw = f"the shard has the shape {list(shard.values.shape)} for {list(shape)}"
    return replace(shard, values=nonsense, flaw=flaw)


def _compare_leaf(
    name: str, shards: list[HostShard], leaf: int, tolerance: Tolerance, devices: Devices
) -> Comparison:
    right, digest = tolerance.values[leaf], digest_of({name: shards})
    gaps = [distance(shard.values, right[shard.index]) for shard in shards]
    if not any(gap.any() for gap in gaps):
        return Comparison(name, "exact", devices, digest=digest)
    wrong = oracles.marked(
        {name: shards}, {name: right}, lambda s: tolerance.wrong(leaf, s.index, s.values)
    )
    # Where they may round differently, the reference is the sharper test of each replica.
    if not (wrong or may_round(right)) and (unequal := oracles.replicas({name: shards})):
        return Comparison(name, "replicas", devices, unequal, digest=digest)
    bounds = tolerance.bounds(leaf)
    if not bounds.any() or not is_inexact(right):
        return Comparison(name, "exact", devices, wrong, digest=digest)
    scale = sizes(right).max() or 1.0
    error, bound = max(gap.max() for gap in gaps) / scale, bounds.max() / scale
    finite = float(error) if np.isfinite(error) else None
    return Comparison(name, "calibrated", devices, wrong, finite, float(bound), digest)


def may_round(values: Any) -> bool:
    """On GPUs, atomic additions let two replicas of one computation round differently."""
    return is_inexact(values) and not compat.platform().sums_in_one_order
