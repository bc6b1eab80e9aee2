"""Runs a program on its mesh, and compares every shard with the reference."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from jaxcomm.core.events import Comparison, Facts, Phase
from jaxcomm.core.task import Devices
from jaxcomm.core.wire import Emit
from jaxcomm.device import compat, oracles, proof, room
from jaxcomm.device.proof import collectives_in
from jaxcomm.device.shards import HostShard, digest_of
from jaxcomm.verification.programs import reading, storage
from jaxcomm.verification.programs.reference.spread import LARGEST, distance, is_inexact, largest
from jaxcomm.verification.programs.reference.tolerance import Tolerance
from jaxcomm.verification.programs.tracing.program import Program


def lower(program: Program, emit: Emit) -> jax.stages.Lowered:
    emit(Phase("lay out the function", "trace"))
    return program.lower()


def compile_(lowered: jax.stages.Lowered, emit: Emit, **options: Any) -> jax.stages.Compiled:
    emit(Phase("compile the sharded function", "compile"))
    return compat.compiled(lowered, **options)


def run(
    program: Program, compiled: jax.stages.Compiled, emit: Emit, is_extra: bool = True
) -> list[Any]:
    """Runs a program. One that `is_extra` runs beside the job, and only if there is room."""
    program.team.require(room.lacking_to_run(compiled, program.devices) if is_extra else "")
    placed = program.placed()
    emit(Phase("run the sharded function", "connect"))
    with program.layout.context():
        outputs: list[Any] = jax.block_until_ready(compiled(*placed))
    emit(Phase("judge the result", "host"))
    return outputs


def describe(mesh: Any, compiled: jax.stages.Compiled | None, emit: Emit) -> None:
    if mesh:
        emit(Facts(mesh=dict(mesh.shape)))
    if compiled:
        emit(
            proof.facts_of("fn", collectives_in(compiled.as_text()), proof.scratch_bytes(compiled))
        )


def outputs_of(program: Program, emit: Emit) -> list[Any]:
    return run(program, compile_(lower(program, emit), emit), emit)


def compare(names: Sequence[str], tolerance: Tolerance, outputs: Sequence[Any]) -> list[Comparison]:
    """Returns a comparison for each non-empty leaf."""
    devices = reading.devices_of(outputs)
    return [
        _compare_leaf(name, reading.shards_of(array), leaf, tolerance, devices)
        for leaf, (name, array) in enumerate(zip(names, outputs, strict=True))
        if array.size
    ]


def wrong_leaves(
    names: Sequence[str], tolerance: Tolerance, outputs: Sequence[Any]
) -> list[Comparison]:
    return [each for each in compare(names, tolerance, outputs) if each.mismatches]


def unequal_replicas(program: Program, outputs: Sequence[Any]) -> str | None:
    """Returns the name of a leaf whose replicas differ within some process, or None."""
    leaves = zip(program.names, outputs, strict=True)
    names = (
        name
        for name, x in leaves
        if has_replicas(x) and oracles.replicas({name: reading.shards_of(x)})
    )
    return next(filter(None, program.team.gather(next(names, None))), None)


def has_replicas(array: Any) -> bool:
    """Tells whether two of this process's devices hold the same shard."""
    if not isinstance(array, jax.Array):
        return False
    places = array.sharding.addressable_devices_indices_map(array.shape)
    return len(set(map(repr, places.values()))) < len(places)


def _compare_leaf(
    name: str, shards: list[HostShard], leaf: int, tolerance: Tolerance, devices: Devices
) -> Comparison:
    right, team = tolerance.values[leaf], tolerance.team
    own = Comparison(name, "exact", devices, digest=digest_of({name: shards}))
    gap = max(float(distance(shard.values, right[shard.index]).max()) for shard in shards)
    if team.any(gap):
        marks = tolerance.wrong(leaf, [(shard.index, shard.values) for shard in shards])
        wrong = oracles.marked(name, shards, right, marks)
        bound = max(
            float(tolerance.bounds(leaf, index).max()) for index in storage.indices_of(right)
        )
        own = replace(own, mismatches=wrong)
        # Where they may round differently, the reference is the sharper test of each replica.
        if not (wrong or may_round(right)) and (unequal := oracles.replicas({name: shards})):
            own = replace(own, method="replicas", mismatches=unequal)
        elif bound and is_inexact(right):
            scale = max(largest(part) for _, part in storage.parts_of(right)) or 1.0
            error = gap / scale if math.isfinite(gap / scale) else None
            own = replace(own, method="calibrated", error=error, bound=min(bound / scale, LARGEST))
    return merged(team.events([own]))


def merged(found: Sequence[Comparison]) -> Comparison:
    """Joins the comparisons of one leaf by several processes."""
    worst = max(found, key=lambda each: (bool(each.mismatches), each.bound or 0))
    digest = hashlib.sha256("".join(each.digest for each in found).encode()).hexdigest()[:16]
    mismatches = tuple(each for comparison in found for each in comparison.mismatches)
    return replace(worst, mismatches=mismatches, digest=digest) if found[1:] else worst


def may_round(values: Any) -> bool:
    """On GPUs, atomic additions let two replicas of one computation round differently."""
    return is_inexact(values) and not compat.platform().sums_in_one_order
