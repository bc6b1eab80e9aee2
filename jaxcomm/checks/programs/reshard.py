"""reshard.*: an array is resharded from one process's mesh to another's.

It catches tiles that are lost, damaged or put in the wrong place between meshes.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxcomm.checks.programs.layouts import LAYOUTS
from jaxcomm.core.events import Skipped
from jaxcomm.core.task import Devices
from jaxcomm.device import compat, oracles, payloads
from jaxcomm.device.context import CheckContext
from jaxcomm.device.transport.peers import Peers
from jaxcomm.device.transport.resharding import ReshardMethod, reshard, sharding_of
from jaxcomm.device.transport.tiles import Placement

# A mesh's layout and the axis that splits each dimension.
_PLACEMENTS: dict[str, tuple[str, tuple[str | None, ...]]] = {
    "rows": ("data", ("data", None)),
    "columns": ("data", (None, "data")),
    "blocks": ("2d", ("data", "model")),
    "partly replicated": ("2d", (None, "model")),
    "replicated": ("data", (None, None)),
    "3-D blocks": ("2d", ("data", None, "model")),
    "3-D partly replicated": ("2d", (None, "data", None)),
}
_QUICK_CASES = (("rows", "partly replicated"),)
_FULL_CASES = (
    *_QUICK_CASES,
    ("blocks", "columns"),
    ("replicated", "rows"),
    ("partly replicated", "replicated"),
    ("3-D blocks", "3-D partly replicated"),
)
_WORDS_PER_SIDE = 8
# Takes the array where this process has it, and returns it where this process gets it.
_Mover = Callable[[jax.Array | None, jax.ShapeDtypeStruct, Placement, Placement], jax.Array | None]


def there_and_back(context: CheckContext, method: ReshardMethod) -> None:
    with Peers(context, "transport") as peers:
        cases = _FULL_CASES if context.task.level == "full" else _QUICK_CASES
        _there_and_back(context, cases, functools.partial(reshard, peers, method=method))


def by_device_put(context: CheckContext) -> None:
    """JAX moves only whole shards between processes, so the layout stays."""

    def move(
        array: jax.Array | None, like: jax.ShapeDtypeStruct, source: Placement, target: Placement
    ) -> jax.Array | None:
        if array is None:  # every process takes part, with a handle to the array
            join, there = jax.make_array_from_single_device_arrays, sharding_of(context, source)
            array = join(like.shape, there, [], dtype=like.dtype)
        context.gather("start the copy", "")
        ends = zip(target.devices, source.devices, strict=True)
        own = {device: (sender,) for device, sender in ends if device in context.own}
        strike = context.faults.strike("device_put", own, lambda: like.size * 4)
        context.phase("copy the array by device_put", "connect", context.task.devices)
        with strike.running():
            arrived = jax.block_until_ready(jax.device_put(array, sharding_of(context, target)))
        context.gather("finish the copy", "")
        return strike.after(arrived) if own else None

    if not compat.copies_between_processes():
        return context.emit(Skipped("this JAX has no device_put between processes"))
    _there_and_back(context, [(name, name) for name in ("rows", "3-D blocks")], move)


def _there_and_back(context: CheckContext, cases: Sequence[tuple[str, str]], move: _Mover) -> None:
    first, second = context.task.groups
    for number, (source, target) in enumerate(cases):
        for back, (senders, receivers) in enumerate([(first, second), (second, first)]):
            route = (_placement(source, senders), _placement(target, receivers))
            _move(context, f"{source} to {target}", *route, move, 2 * number + back)


def _placement(name: str, devices: Devices) -> Placement:
    layout, spec = _PLACEMENTS[name]
    return Placement(devices, LAYOUTS[layout].mesh_shape(len(devices)), spec)


def _move(
    context: CheckContext,
    what: str,
    source: Placement,
    target: Placement,
    move: _Mover,
    round_: int,
) -> None:
    parts = zip(source.parts(), target.scattered().parts(), strict=True)
    shape = tuple(_WORDS_PER_SIDE * math.lcm(*pair) for pair in parts)
    want = {"array": payloads.bits(context.task.seed, 0, round_, math.prod(shape)).reshape(shape)}
    array = None
    if source.devices[0] in context.own:
        array = context.place("the array", want["array"], sharding_of(context, source))
    arrived = move(array, jax.ShapeDtypeStruct(shape, np.uint32), source, target)
    if arrived is not None:
        got = context.read(what, {"array": arrived})
        mismatches = oracles.bitwise(got, want, oracles.origin_finder(want))
        context.record(what, "bitwise", context.task.devices, mismatches)
