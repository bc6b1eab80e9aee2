"""pipeline.*: a train step cut into stages on disjoint meshes.

In one process, activations and gradients travel by device_put. With a process for each stage they
are resharded over the transport, as in Alpa. Either way it catches damage between meshes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import jax
import numpy as np

from jaxcomm.checks.programs import training
from jaxcomm.checks.programs.layouts import LAYOUTS, Layout, fitted
from jaxcomm.checks.programs.stages import PlacedStage, boundary
from jaxcomm.device import oracles
from jaxcomm.device.context import CheckContext
from jaxcomm.device.transport.peers import Peers
from jaxcomm.device.transport.resharding import reshard, sharding_of
from jaxcomm.device.transport.tiles import Placement
from jaxcomm.models.problem import Problem

LAYERS = 6


@dataclass(frozen=True)
class _Hop:
    what: str
    source: Placement
    target: Placement
    like: jax.ShapeDtypeStruct


# Takes None, or returns None, where that end of the hop is in another process.
_Courier = Callable[[_Hop, jax.Array | None], jax.Array | None]


def in_one_process(context: CheckContext) -> None:
    def send(hop: _Hop, array: jax.Array | None) -> jax.Array:
        """Copies an array to the next stage. A damaged one is replaced, so it does not spread."""
        target = sharding_of(context, hop.target)
        arrived = context.copy(hop.what, array, target)
        context.phase(f"read {hop.what}", "run", hop.source.devices)
        sent = np.asarray(array)
        mismatches = oracles.bitwise(context.read(hop.what, {"copy": arrived}), {"copy": sent})
        if not context.record(
            hop.what, "bitwise", hop.source.devices + hop.target.devices, mismatches
        ):
            arrived = context.place(hop.what, sent, target)
        return arrived

    # Between equal meshes with one layout, device_put copies from device to device. A mesh of
    # another size splits the width instead, or the batch would have to divide by both sizes.
    sizes = [len(group) for group in context.task.groups]
    _train(context, [LAYOUTS["data" if size == sizes[0] else "tensor"] for size in sizes], send)


def across_processes(context: CheckContext) -> None:
    with Peers(context, "transport") as peers:

        def send(hop: _Hop, array: jax.Array | None) -> jax.Array | None:
            return reshard(peers, array, hop.like, hop.source, hop.target, "send")

        _train(context, [LAYOUTS["data"], LAYOUTS["tensor"]], send)


def _train(context: CheckContext, layouts: Sequence[Layout], send: _Courier) -> None:
    groups = context.task.groups
    context.note("stages", groups)
    meshes = [(layout, len(group)) for layout, group in zip(layouts, groups, strict=True)]
    own = tuple(device for device in context.task.devices if device in context.own)
    for exact in (True, False) if context.thorough else (True,):
        problem = fitted(meshes, exact=exact, layers=LAYERS)
        # Exact values that match float64 also match a single device. Only a thorough run has each
        # process compile the whole step to confirm that.
        needs_reference = context.thorough or own == context.task.devices
        bound = training.calibrate(context, problem, own) if needs_reference else None
        stages = {
            number: PlacedStage(context, problem, layout, number)
            for number, layout in enumerate(layouts)
            if groups[number][0] in own
        }
        places = [boundary(layout, group) for layout, group in zip(layouts, groups, strict=True)]
        order = range(len(groups))
        _flow(problem, "activations", order, places, stages, PlacedStage.forward, send)
        _flow(problem, "gradient", order[::-1], places, stages, PlacedStage.backward, send)
        for stage in stages.values():
            stage.update(bound)


def _flow(
    problem: Problem,
    leaf: str,
    order: range,
    places: Sequence[Placement],
    stages: dict[int, PlacedStage],
    work: Callable[[PlacedStage, int, jax.Array | None], jax.Array | None],
    send: _Courier,
) -> None:
    """Takes every micro-batch through the stages in this order."""
    like = jax.ShapeDtypeStruct(problem.batch_shape[1:], np.float32)
    for micro_batch in range(problem.micro_batches):
        array = work(stages[order[0]], micro_batch, None) if order[0] in stages else None
        for sender, receiver in pairwise(order):
            what = f"{leaf} from stage {sender} to stage {receiver}"
            array = send(_Hop(what, places[sender], places[receiver], like), array)
            if receiver in stages:
                array = work(stages[receiver], micro_batch, array)
