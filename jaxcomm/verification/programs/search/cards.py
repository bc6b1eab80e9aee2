"""On GPUs, tells a bad card or link from a bug in the compiler."""

import contextlib
import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcomm.core.events import Phase
from jaxcomm.core.wire import Emit
from jaxcomm.device import compat, payloads
from jaxcomm.device.compat import JaxDevice
from jaxcomm.device.compat.internals import Equation
from jaxcomm.verification.events import CardTrial, CaseStage
from jaxcomm.verification.programs import sharded
from jaxcomm.verification.programs.reference.spread import distance
from jaxcomm.verification.programs.reference.tolerance import Tolerance
from jaxcomm.verification.programs.tracing import jaxprs
from jaxcomm.verification.programs.tracing.jaxprs import Site
from jaxcomm.verification.programs.tracing.layout import on_other_mesh
from jaxcomm.verification.programs.tracing.program import Program

_MOST_WORDS = 1 << 22  # that a device sends


def try_cards(
    stage: CaseStage, tolerance: Tolerance, outputs: list[Any] | None, emit: Emit
) -> CardTrial:
    """`outputs` are the sharded program's, if that is what failed."""
    reference, everyone = tolerance.reference, jax.devices()
    used = sharded.devices_of(outputs) if outputs else tuple(range(len(everyone)))
    alone = {}
    for position in used:
        there = reference.variant(reference.program, everyone[position])
        with contextlib.suppress(Exception):  # as on a card of another compute capability
            values = there.op_by_op()[0] if stage == "op by op" else there.compiled()
            alone[position] = tolerance.accepts(values)
    right, wrong = (tuple(n for n in alone if alone[n] is side) for side in (True, False))
    if not outputs:
        # The only card is its own control, if it is right operation by operation.
        controlled = len(wrong) > 1 or (len(used) == 1 and stage == "one device")
        return CardTrial(right, wrong, clears_the_cards=controlled and wrong == used)
    trial, devices = CardTrial(right, wrong), [everyone[position] for position in used]
    with contextlib.suppress(Exception):
        if right == used:
            trial = replace(trial, transfers_work=_transfers_work(reference.program, devices, emit))
        if trial.transfers_work:
            again = sharded.outputs_of(_rotated(reference.program, devices), emit)
            same = _same_wrong_values(tolerance, outputs, again)
            trial = replace(trial, same_when_rotated=same, clears_the_cards=same)
    return trial


def _transfers_work(program: Program, devices: list[JaxDevice], emit: Emit) -> bool:
    """Between two cards a rotation leaves the link where it was, so it needs a test of its own."""
    largest = max(math.prod(aval.shape) for aval in jaxprs.types_in(program.jaxpr))
    count, mesh = len(devices), Mesh(np.array(devices), ("all",))
    words = math.ceil(min(largest, _MOST_WORDS) / count)
    sent = payloads.bits(0, 0, 0, count * count * words).reshape(count, count, words)

    def exchange(own: Any) -> Any:
        return lax.all_to_all(own, "all", 1, 1, tiled=True), lax.psum(own, "all")

    emit(Phase("compile and run plain transfers", "compile"))
    spec = PartitionSpec("all")
    with compat.without_mesh():
        placed = jax.device_put(sent, NamedSharding(mesh, spec))
        swapped, summed = jax.jit(compat.shard_map(exchange, mesh, spec, spec))(placed)
    total = sent.sum(0, dtype=np.uint32)
    return np.array_equal(swapped, sent.swapaxes(0, 1)) and bool(
        (np.asarray(summed) == total).all()
    )


def _rotated(program: Program, devices: list[JaxDevice]) -> Program:
    """Each device takes the next one's place, in every mesh that the program names."""
    successor = dict(zip(devices, [*devices[1:], devices[0]], strict=True))

    def move(mesh: Mesh) -> Mesh:
        if mesh.empty:
            return mesh
        moved = np.array([successor[each] for each in mesh.devices.flat])
        return compat.with_devices(mesh, moved.reshape(mesh.devices.shape))

    def change(site: Site) -> list[Equation]:
        return [
            jaxprs.with_params(
                site.equation,
                lambda value: isinstance(value, (Mesh, NamedSharding)),
                lambda each: move(each) if isinstance(each, Mesh) else on_other_mesh(each, move),
            )
        ]

    jaxpr = jaxprs.rewritten(program.jaxpr, change)
    return replace(program, jaxpr=jaxpr, layout=program.layout.moved(move))


def _same_wrong_values(tolerance: Tolerance, outputs: list[Any], again: list[Any]) -> bool:
    """At each place in the mesh. A bad card would have spoiled another share of the work."""
    if all(_order(a) == _order(b) for a, b in zip(outputs, again, strict=True)):
        return False  # the function chooses its devices itself
    return all(
        (distance(before.values, after.values) <= tolerance.final_bounds(leaf)[before.index]).all()
        for leaf, (first, second) in enumerate(zip(outputs, again, strict=True))
        for before, after in zip(sharded.shares_of(first), sharded.shares_of(second), strict=True)
    )


def _order(array: jax.Array) -> list[JaxDevice]:
    return [shard.device for shard in array.addressable_shards]
