"""Carries out a plan of tile transfers.

GPUs cut and join tiles themselves. NumPy does it for virtual devices, whose memory is the host's.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxcomm.device import compat, payloads
from jaxcomm.device.context import CheckContext
from jaxcomm.device.transport import tiles
from jaxcomm.device.transport.interface import SEND, Operation
from jaxcomm.device.transport.peers import Peers
from jaxcomm.device.transport.tiles import Box, Placement, Transfer, shape_of
from jaxcomm.models.problem import Array

ReshardMethod = Literal["send", "broadcast", "scatter-gather"]


def sharding_of(context: CheckContext, placement: Placement) -> NamedSharding:
    mesh = context.mesh(placement.devices, placement.axes)
    return NamedSharding(mesh, PartitionSpec(*placement.spec))


def reshard(
    peers: Peers,
    array: jax.Array | None,
    like: jax.ShapeDtypeStruct,
    source: Placement,
    target: Placement,
    method: ReshardMethod,
) -> jax.Array | None:
    """Moves an array between meshes. Only the source's process passes it; the target's gets it."""
    if method == "scatter-gather":  # each tile crosses once, and the target's mesh does the rest
        part = reshard(peers, array, like, source, target.scattered(), "send")
        return None if part is None else _gathered(peers.context, part, target)
    context, held, wanted = peers.context, source.boxes(like.shape), target.boxes(like.shape)
    shards = (
        {}
        if array is None
        else {context.positions[s.device]: s.data for s in array.addressable_shards}
    )
    pieces = {
        device: jax.device_put(payloads.poison(shape_of(box), like.dtype), context.devices[device])
        for device, box in wanted.items()
        if device in context.own
    }
    everyone = tuple(sorted(source.devices + target.devices))
    for transfers in tiles.plan(held, wanted, broadcast=method == "broadcast"):
        for operation, batch in _operations(transfers, method, everyone, like.dtype.name):
            context.phase("cut tiles", "compile")
            sent = {
                operation.members.index(t.sender): _cut(shards[t.sender], held[t.sender], t.tile)
                for t in batch
                if t.sender in shards
            }
            received = peers.exchange(operation, sent)
            context.phase("join tiles", "compile")
            for tile, device in ((t.tile, d) for t in batch for d in t.receivers if d in pieces):
                arrived = received[operation.members.index(device)]
                pieces[device] = _paste(pieces[device], wanted[device], arrived, tile)
    if not pieces:
        return None
    whole = list(pieces.values())
    return jax.make_array_from_single_device_arrays(like.shape, sharding_of(context, target), whole)


def _gathered(context: CheckContext, array: jax.Array, target: Placement) -> jax.Array:
    program = context.compile("an all-gather", jnp.copy, (array,), sharding_of(context, target))
    whole: jax.Array = context.run(program, array)
    return whole


def _operations(
    transfers: list[Transfer], method: ReshardMethod, everyone: tuple[int, ...], dtype: str
) -> Iterator[tuple[Operation, list[Transfer]]]:
    shape = shape_of(transfers[0].tile)
    if method == "send":
        routes = tuple(
            (everyone.index(t.sender), everyone.index(t.receivers[0])) for t in transfers
        )
        yield Operation(SEND, everyone, shape, dtype, routes), transfers
        return
    for transfer in transfers:
        members = tuple(sorted((transfer.sender, *transfer.receivers)))
        root = members.index(transfer.sender)
        yield Operation("broadcast", members, shape, dtype, root=root), [transfer]


def _cut(shard: jax.Array, box: Box, tile: Box) -> jax.Array:
    if tile == box:
        return shard
    if compat.platform().virtual:
        return _beside(shard, np.asarray(shard)[_place(tile, box)])
    return _cutter(_like(shard), shape_of(tile))(shard, _offset(tile, box))


def _paste(piece: jax.Array, box: Box, arrived: jax.Array, tile: Box) -> jax.Array:
    """Writes a tile into a shard and waits, as the transport may reuse the tile's memory."""
    if tile == box:
        return arrived
    if compat.platform().virtual:
        values = np.array(piece)
        values[_place(tile, box)] = arrived
        return _beside(piece, values)
    paste = _paster(_like(piece), shape_of(tile))
    return paste(piece, arrived, _offset(tile, box)).block_until_ready()


def _offset(tile: Box, within: Box) -> list[np.int32]:
    return [np.int32(inner[0] - outer[0]) for inner, outer in zip(tile, within, strict=True)]


def _place(tile: Box, within: Box) -> tuple[slice, ...]:
    starts = _offset(tile, within)
    return tuple(slice(at, at + size) for at, size in zip(starts, shape_of(tile), strict=True))


def _beside(array: jax.Array, values: Array) -> jax.Array:
    placed: jax.Array = jax.device_put(values, *array.devices())
    return placed


def _like(array: jax.Array) -> jax.ShapeDtypeStruct:
    (device,) = array.devices()
    return jax.ShapeDtypeStruct(
        array.shape, array.dtype, sharding=compat.single_device_sharding(device)
    )


@functools.lru_cache(maxsize=256)
def _cutter(whole: jax.ShapeDtypeStruct, tile: tuple[int, ...]) -> Callable[..., jax.Array]:
    cut = jax.jit(functools.partial(lax.dynamic_slice, slice_sizes=tile))
    return cut.lower(whole, [np.int32(0)] * len(tile)).compile()


@functools.lru_cache(maxsize=256)
def _paster(whole: jax.ShapeDtypeStruct, tile: tuple[int, ...]) -> Callable[..., jax.Array]:
    part = jax.ShapeDtypeStruct(tile, whole.dtype, sharding=whole.sharding)
    paste = jax.jit(lax.dynamic_update_slice)
    return paste.lower(whole, part, [np.int32(0)] * len(tile)).compile()
