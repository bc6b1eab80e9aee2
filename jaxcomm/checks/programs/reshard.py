"""reshard.*: an array is resharded from one process's mesh to another's.

It catches tiles that are lost, damaged or put in the wrong place between meshes.
"""

import math

import jax
import numpy as np

from jaxcomm.checks.programs.layouts import LAYOUTS
from jaxcomm.core.task import Devices
from jaxcomm.device import oracles, payloads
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
}
_QUICK_CASES = (("rows", "partly replicated"),)
_FULL_CASES = (
    *_QUICK_CASES,
    ("blocks", "columns"),
    ("replicated", "rows"),
    ("partly replicated", "replicated"),
)
_WORDS_PER_SIDE = 8


def there_and_back(context: CheckContext, method: ReshardMethod) -> None:
    first, second = context.task.groups
    cases = _FULL_CASES if context.task.level == "full" else _QUICK_CASES
    with Peers(context, "transport") as peers:
        for number, (source, target) in enumerate(cases):
            for back, (senders, receivers) in enumerate([(first, second), (second, first)]):
                route = (_placement(source, senders), _placement(target, receivers))
                _move(peers, f"{source} to {target}", *route, method, 2 * number + back)


def _placement(name: str, devices: Devices) -> Placement:
    layout, spec = _PLACEMENTS[name]
    return Placement(devices, LAYOUTS[layout].mesh_shape(len(devices)), spec)


def _move(
    peers: Peers,
    what: str,
    source: Placement,
    target: Placement,
    method: ReshardMethod,
    round_: int,
) -> None:
    context = peers.context
    parts = zip(source.parts(), target.parts(), strict=True)
    shape = tuple(_WORDS_PER_SIDE * math.lcm(*pair) for pair in parts)
    want = {"array": payloads.bits(context.task.seed, 0, round_, math.prod(shape)).reshape(shape)}
    array = None
    if source.devices[0] in context.own:
        array = context.place("the array", want["array"], sharding_of(context, source))
    arrived = reshard(peers, array, jax.ShapeDtypeStruct(shape, np.uint32), source, target, method)
    if arrived is not None:
        got = context.read(what, {"array": arrived})
        mismatches = oracles.bitwise(got, want, oracles.origin_finder(want))
        context.record(what, "bitwise", context.task.devices, mismatches)
