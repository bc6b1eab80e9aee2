"""Runs a function sharded and on one device, and reports the comparison as events."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxcomm.core.errors import UsageError
from jaxcomm.core.events import CaseProgress, Caveat, Comparison, Divergence, Fact, Phase
from jaxcomm.core.task import Devices
from jaxcomm.core.text import clip, some
from jaxcomm.device import compat, fingerprint, oracles, proof
from jaxcomm.device.shards import HostShard
from jaxcomm.device.supervisor_link import Emit
from jaxcomm.verification.programs import interpreter
from jaxcomm.verification.programs.locate import locate
from jaxcomm.verification.programs.noise import Jittered
from jaxcomm.verification.programs.reference import (
    Reference,
    Tolerance,
    as_number,
    distance,
    is_inexact,
)
from jaxcomm.verification.programs.traced import TracedFunction, VerifyRequest, plain

# A leaf proves little where rounding alone moves most of its elements by this share.
_TOO_NOISY = 0.5
_ROUNDING_OF_EXPECTED = 4


def examine(request: VerifyRequest, emit: Emit) -> None:
    emit(Phase("trace the function", "trace"))
    traced = TracedFunction(request)
    tolerance = one_device(traced, emit)
    not_numbers = [
        name for name, v in zip(traced.names, tolerance.values, strict=True) if (v != v).any()
    ]
    if not_numbers:
        raise UsageError(f"on one device too, {some(not_numbers, 3)} holds NaN")
    unexpected = _against_expected(request, traced, tolerance, emit)
    if unexpected and not interpreter.holds(traced.jaxpr, "shard_map"):
        raise UsageError(f"on one device too, {unexpected}")
    outputs, compiled = run_sharded(traced, emit)
    wrong = compare(traced, tolerance, outputs, emit)
    finite = (
        np.nan_to_num(np.abs(as_number(v)), posinf=0).mean() for v in tolerance.values if v.size
    )
    emit(Fact("magnitude", float(min(sum(finite), np.finfo(np.float64).max))))
    if unexpected and not wrong:
        _fail_as_written(request, traced, outputs, emit)
    elif wrong:
        divergence = _divergence(traced, tolerance, emit)
        by_hand = interpreter.holds(traced.jaxpr, "shard_map")
        if by_hand and divergence.operation is None and _unequal_copies(traced, outputs):
            remark = f"Its devices hold different values where it claims one. {divergence.remark}"
            divergence = Divergence(None, remark=remark, unreduced=True)
        emit(divergence)
    else:
        _add_caveats(traced, tolerance, outputs, compiled, emit)


def _unequal_copies(traced: TracedFunction, outputs: list[Any]) -> str | None:
    """The first leaf whose replicas differ."""
    leaves = zip(traced.names, outputs, strict=True)
    return next((name for name, x in leaves if oracles.replicas({name: shares_of(x)})), None)


def one_device(traced: TracedFunction, emit: Emit) -> Tolerance:
    def replay(device: interpreter.OneDevice, inputs: Sequence[Any]) -> list[Any]:
        return device.run(traced.jaxpr, inputs)

    def call(device: interpreter.OneDevice, inputs: Sequence[Any]) -> list[Any]:
        if isinstance(device, Jittered):
            return [device.jitter(v) for v in traced.flat(*map(device.jitter, inputs))]
        return traced.flat(*inputs)

    try:
        return Tolerance(Reference(replay, emit), traced.inputs)
    except Exception as error:
        tolerance = Tolerance(Reference(call, emit), traced.inputs)
        reason = clip(f"{type(error).__name__}: {error}".partition("\n")[0])
        text = (
            f"the reference keeps the function's own shardings, as it cannot be replayed ({reason})"
        )
        emit(Caveat("weak-reference", text))
        return tolerance


def run_sharded(
    traced: TracedFunction, emit: Emit, effort: compat.Effort = "full"
) -> tuple[list[Any], jax.stages.Compiled]:
    emit(Phase("lay out the function", "trace"))
    placed = traced.placed()
    lowered = traced.lower(placed)
    emit(CaseProgress("sharded"))
    emit(Phase("compile the sharded function", "compile"))
    compiled = compat.compiled(lowered, effort)
    emit(Phase("run the sharded function", "connect"))
    with traced.context():
        outputs = jax.block_until_ready(compiled(*placed))
    emit(CaseProgress("judging"))
    emit(Phase("judge the result", "host"))
    if traced.mesh:
        emit(Fact("mesh", dict(traced.mesh.shape)))
    emit(Fact("collectives", {"fn": sorted(proof.collectives_in(compiled.as_text()))}))
    emit(Fact("memory", fingerprint.memory("fn", compiled)))
    return outputs, compiled


def compare(traced: TracedFunction, tolerance: Tolerance, outputs: list[Any], emit: Emit) -> bool:
    """Reports a comparison for each leaf, and returns whether any is wrong."""
    devices, any_wrong = devices_of(outputs), False
    for leaf, (name, array) in enumerate(zip(traced.names, outputs, strict=True)):
        if array.size:
            comparison = _compare_leaf(name, shares_of(array), leaf, tolerance, devices)
            any_wrong |= bool(comparison.mismatches)
            emit(comparison)
    return any_wrong


def devices_of(outputs: Sequence[Any]) -> Devices:
    used = {device for array in outputs for device in array.sharding.device_set}
    return tuple(n for n, device in enumerate(jax.devices()) if device in used)


def shares_of(array: jax.Array) -> list[HostShard]:
    everyone = jax.devices()
    return [
        HostShard(everyone.index(shard.device), shard.index, np.asarray(shard.data))
        for shard in compat.valid_shards(array)
    ]


def _compare_leaf(
    name: str, shares: list[HostShard], leaf: int, tolerance: Tolerance, devices: Devices
) -> Comparison:
    right, digest = tolerance.values[leaf], fingerprint.digest({name: shares})
    gaps = [distance(share.values, right[share.index]) for share in shares]
    if not any(gap.any() for gap in gaps):
        return Comparison(name, "exact", devices, digest=digest)
    wrong = oracles.marked(
        {name: shares}, {name: right}, lambda s: tolerance.wrong(leaf, s.index, s.values)
    )
    if not wrong and (unequal := oracles.replicas({name: shares})) and _replicas_must_agree(right):
        return Comparison(name, "replicas", devices, unequal, digest=digest)
    bounds = tolerance.bounds[leaf]
    if not bounds.any() or not is_inexact(right):
        return Comparison(name, "exact", devices, wrong, digest=digest)
    scale = np.nan_to_num(np.abs(as_number(right)), posinf=0).max() or 1.0
    error, bound = max(gap.max() for gap in gaps) / scale, bounds.max() / scale
    finite = float(error) if np.isfinite(error) else None
    return Comparison(name, "calibrated", devices, wrong, finite, float(bound), digest)


def _replicas_must_agree(values: Any) -> bool:
    """On GPUs, atomic additions let two copies of one computation round differently."""
    return compat.platform().sums_in_one_order or not is_inexact(values)


def _divergence(traced: TracedFunction, tolerance: Tolerance, emit: Emit) -> Divergence:
    def is_wrong(outputs: list[Any]) -> bool:
        return compare(traced, tolerance, outputs, lambda event: None)

    try:
        return locate(traced, is_wrong, emit)
    except Exception as error:
        reason = clip(f"{type(error).__name__}: {error}".partition("\n")[0])
        return Divergence(None, remark=f"Its intermediate values cannot be watched ({reason}).")


def _expected(request: VerifyRequest, traced: TracedFunction) -> list[Any]:
    assert request.expected is not None
    with compat.without_mesh():
        leaves = [np.asarray(plain(v)) for v in jax.tree.leaves(request.expected(*request.args))]
    shapes = [aval.shape for aval in traced.jaxpr.out_avals]
    if [leaf.shape for leaf in leaves] != shapes:
        raise UsageError(f"expected gives shapes {[x.shape for x in leaves]}, and fn {shapes}")
    return leaves


def _against_expected(
    request: VerifyRequest, traced: TracedFunction, tolerance: Tolerance, emit: Emit
) -> str:
    """How the result on one device differs from the user's own answer, if it does."""
    if request.expected is None:
        return ""
    emit(Phase("compute the expected result", "host"))
    for leaf, wanted in enumerate(_expected(request, traced)):
        got = tolerance.values[leaf]
        if is_inexact(got):
            # The answer may be worked out in another precision, and by another formula.
            room = _ROUNDING_OF_EXPECTED * float(jax.numpy.finfo(got.dtype).eps)
            size = np.nan_to_num(np.abs(as_number(got)), posinf=0)
            wanted = np.where(distance(wanted, got) <= room * size, as_number(got), wanted)
        if (wrong := tolerance.wrong(leaf, ..., wanted)).any():
            name = traced.names[leaf]
            return f"{name} differs from expected in {wrong.sum()} of {wrong.size} elements"
    return ""


def _fail_as_written(
    request: VerifyRequest, traced: TracedFunction, outputs: list[Any], emit: Emit
) -> None:
    """The devices do what the shard_map says, and that is not what the user expects."""
    for name, array, wanted in zip(traced.names, outputs, _expected(request, traced), strict=True):
        if array.size and (wrong := oracles.exact({name: shares_of(array)}, {name: wanted})):
            emit(Comparison(f"{name}, against expected", "exact", devices_of(outputs), wrong))
    remark = "The devices do what its shard_map says, which is not what expected says."
    emit(Divergence(None, remark=remark, unreduced=True))


def _add_caveats(
    traced: TracedFunction,
    tolerance: Tolerance,
    outputs: list[Any],
    compiled: jax.stages.Compiled,
    emit: Emit,
) -> None:
    replicated = all(array.sharding.is_fully_replicated for array in outputs)
    if replicated and not proof.collectives_in(compiled.as_text()):
        how = "every device computes all of it" if devices_of(outputs)[1:] else "one device ran it"
        emit(Caveat("not-sharded", f"the function ended up not sharded at all: {how}"))
    if leaf := _unequal_copies(traced, outputs):
        text = f"the copies of {leaf} differ, within its rounding noise; is a reduction missing?"
        emit(Caveat("weak-reference", text))
    for name, values in zip(traced.names, tolerance.values, strict=True):
        if values.size and is_inexact(values) and np.isinf(as_number(values)).all():
            emit(Caveat("weak-reference", f"{name} is all infinite, so an error could hide"))
    if "bounds" in vars(tolerance):
        pairs = zip(tolerance.bounds, tolerance.values, strict=True)
        noisy = [(b > _TOO_NOISY * np.abs(as_number(v))).mean() > 0.5 for b, v in pairs if b.any()]
        if noisy and all(noisy):
            text = "rounding alone changes most of the result by half, so an error could hide"
            emit(Caveat("weak-reference", text))


def examine_exactly(request: VerifyRequest, emit: Emit) -> None:
    emit(Phase("compile and run the function on one device", "compile"))
    on_one_device = jax.jit(request.expected or request.fn).lower(*request.args)
    right = jax.tree.leaves(compat.compiled(on_one_device, "least")(*request.args))
    traced = TracedFunction(request)
    outputs, _ = run_sharded(traced, emit, "unoptimised")
    got = dict(zip(traced.names, map(shares_of, outputs), strict=True))
    wrong = oracles.exact(got, dict(zip(traced.names, map(np.asarray, right), strict=True)))
    emit(Comparison("result", "exact", devices_of(outputs), wrong, digest=fingerprint.digest(got)))
