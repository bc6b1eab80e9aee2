"""One stage's mesh, and the programs that it runs for each layer.

An activation is cut by rows into tiles, the same number on every mesh. A device holds several
tiles as separate buffers, so that meshes of unequal size exchange them with no cutting or joining.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxcomm.core.task import Devices
from jaxcomm.device.context import CheckContext
from jaxcomm.device.programs import CompiledProgram
from jaxcomm.device.proof import ANY_COLLECTIVE
from jaxcomm.models.problem import Array, Tree
from jaxcomm.models.stack import Layer, Stack

# Arrays of bits that are sharded by rows. Piece n holds each device's nth tile.
Pieces = list[jax.Array]
Call = Callable[[], tuple[Any, Pieces]]  # queues a program that has been compiled
_AXIS = "stage"


def bits_of(dtype: Any) -> np.dtype[Any]:
    """Returns the type in which values travel, as CuPy lacks bfloat16."""
    return np.dtype(f"u{np.dtype(dtype).itemsize}")


def tile_owner(devices: Devices, tile: int, tiles: int) -> int:
    return devices[tile * len(devices) // tiles]


class Stage:
    def __init__(
        self, context: CheckContext, model: Stack, number: int, devices: Devices, tiles: int
    ) -> None:
        self.number, self.devices = number, devices
        self._context, self._model, self._each = context, model, tiles // len(devices)
        mesh = context.mesh(devices, {_AXIS: len(devices)})
        self.whole, self._by_rows = NamedSharding(mesh, P()), NamedSharding(mesh, P(_AXIS))
        self._programs: dict[str, CompiledProgram] = {}

    def place(self, what: str, arrays: Sequence[Array]) -> list[Pieces]:
        split = functools.partial(_cut, len(self.devices), self._each)
        pieces = [split(array.view(bits_of(array.dtype))) for array in arrays]
        placed: list[Pieces] = self._context.place(what, pieces, self._by_rows)
        return placed

    def place_params(self, layer: int, params: Tree, replicated: bool) -> Tree:
        """Every second stage shards its weights too, which takes other collectives."""
        is_shared = self._model.tied and layer in (0, len(self._model.layers) - 1)

        def sharding(leaf: Array) -> NamedSharding:
            if (
                replicated
                or is_shared
                or self.number % 2 == 0
                or leaf.shape[-1] % len(self.devices)
            ):
                return self.whole
            return NamedSharding(self.whole.mesh, P(*[None] * (leaf.ndim - 1), _AXIS))

        placed: Tree = self._context.place("parameters", params, jax.tree.map(sharding, params))
        return placed

    def buffers(self, array: jax.Array) -> list[jax.Array]:
        held = {self._context.positions[s.device]: s.data for s in array.addressable_shards}
        return [held[device] for device in self.devices]

    def tiles(self, pieces: Pieces) -> list[jax.Array]:
        return [tile for own in zip(*map(self.buffers, pieces), strict=True) for tile in own]

    def pieces(self, tiles: Sequence[jax.Array]) -> Pieces:
        shape = (len(self.devices) * tiles[0].shape[0], *tiles[0].shape[1:])
        join = functools.partial(jax.make_array_from_single_device_arrays, shape, self._by_rows)
        return [join(list(tiles[n :: self._each])) for n in range(self._each)]

    def forward(self, layer: Layer, params: Tree, x: Pieces, seeds: Any) -> Call:
        """The call returns the layer's output, and its input with all bits inverted."""
        function = functools.partial(_forward, layer, self._model.hidden.dtype, len(self.devices))
        name = f"forward pass of the {layer.name}"
        return self._call(name, function, (params, seeds), x, self._by_rows)

    def backward(
        self, layer: Layer, params: Tree, saved: Pieces, grad: Pieces, sums: Tree, seeds: Any
    ) -> Call:
        """Likewise, with the new `sums` of gradients beside the output. `saved` is as seen."""
        function = functools.partial(_backward, layer, self._model.hidden.dtype, len(self.devices))
        name, out = f"backward pass of the {layer.name}", (self._by_rows, _shardings(params))
        return self._call(name, function, (params, seeds, saved, sums), grad, out, [ANY_COLLECTIVE])

    def read(self, name: str, arrived: Pieces) -> Call:
        """The call only returns what a kernel saw of the arrays, with all bits inverted."""
        return self._call(f"reading of {name}", lambda seen: [], (), arrived, [])

    def run(self, name: str, function: Callable[..., Any], like: Any, *operands: Any) -> Any:
        """Queues a program without tiles. Its result is sharded as `like` is."""
        return self._call(name, function, operands, [], _shardings(like))()[0]

    def _call(
        self, name: str, function: Any, operands: Any, arrived: Pieces, out: Any, needs: Any = ()
    ) -> Call:
        context, rounds = self._context, not self._model.exact
        if name not in self._programs:
            with context.aside(f"prepare the {name}", "host"):
                self._programs[name] = context.compile(
                    f"{name} on stage {self.number}",
                    functools.partial(_keeping_what_arrived, function),
                    (operands, arrived),
                    (out, self._by_rows),
                    needs,
                    optimised=rounds,
                    tuned=rounds,
                )
        return functools.partial(context.launch, self._programs[name], operands, arrived)


def _shardings(tree: Any) -> Any:
    return jax.tree.map(lambda each: getattr(each, "sharding", each), tree)


def _keeping_what_arrived(function: Callable[..., Any], operands: Any, arrived: Pieces) -> Any:
    """Only the first kernel reads what arrived, and what it saw is kept. Late bytes show there."""
    if not arrived:
        return function(*operands), []
    seen = lax.optimization_barrier([~piece for piece in arrived])
    return function(*operands, seen), seen


def _forward(layer: Layer, dtype: Any, count: int, params: Tree, seeds: Any, x: Pieces) -> Pieces:
    return _packed(count, len(x), layer.forward(params, _unpacked(dtype, count, x), *seeds))


def _backward(
    layer: Layer,
    dtype: Any,
    count: int,
    params: Tree,
    seeds: Any,
    x: Pieces,
    sums: Tree,
    grad: Pieces,
) -> tuple[Pieces, Tree]:
    unpacked = (_unpacked(dtype, count, each) for each in (x, grad))
    grads, x_grad = layer.backward(params, *unpacked, *seeds)
    return _packed(count, len(x), x_grad), jax.tree.map(jnp.add, sums, grads)


def _unpacked(dtype: Any, devices: int, seen: Pieces) -> jax.Array:
    rest = seen[0].shape[1:]
    joined = jnp.stack([piece.reshape(devices, -1, *rest) for piece in seen], 1).reshape(-1, *rest)
    return lax.bitcast_convert_type(~joined, dtype)


def _packed(devices: int, each: int, x: jax.Array) -> Pieces:
    return _cut(devices, each, lax.bitcast_convert_type(x, bits_of(x.dtype)))


def _cut(devices: int, each: int, x: Any) -> list[Any]:
    by_tile = x.reshape(devices, each, -1, *x.shape[1:])
    return [by_tile[:, n].reshape(-1, *x.shape[1:]) for n in range(each)]
