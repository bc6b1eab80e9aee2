"""How the MLP is laid out on a mesh. The train step is written once; a layout is a row here."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxcomm.core.topology import prime_factors
from jaxcomm.device.proof import ANY_COLLECTIVE, REDUCTIONS
from jaxcomm.models.problem import Problem, Tree

Axes = str | tuple[str, ...] | None


@dataclass(frozen=True)
class Layout:
    axes: tuple[str, ...]  # of the mesh
    batch: Axes = None  # splits the examples
    model: Axes = None  # splits kernels by columns and by rows in turn, as Megatron-LM does
    weights: Axes = None  # splits the kernels' other dimension, as FSDP does
    needs: tuple[Collection[str], ...] = (REDUCTIONS,)
    manual: bool = False  # by shard_map, with its collective written out

    def mesh_shape(self, devices: int) -> dict[str, int]:
        """Returns axis sizes as nearly equal as the device count allows, the longest last."""
        sizes = [1] * len(self.axes)
        for factor in reversed(prime_factors(devices)):
            sizes[sizes.index(min(sizes))] *= factor
        return dict(zip(self.axes, sorted(sizes), strict=True))

    def row_multiple(self, devices: int) -> int:
        return self._parts(self.batch, devices)

    def width_multiple(self, devices: int) -> int:
        return math.lcm(self._parts(self.model, devices), self._parts(self.weights, devices))

    def state_specs(self, tree: Tree) -> Tree:
        """Returns PartitionSpecs for any tree of parameter-shaped leaves and scalars."""

        def spec(path: Any, leaf: Any) -> P:
            if leaf.ndim == 0:
                return P()
            by_columns = int(path[-2].key.removeprefix("layer")) % 2 == 0
            kernel = (self.weights, self.model) if by_columns else (self.model, self.weights)
            return P(*kernel[-leaf.ndim :])

        specs: Tree = jax.tree_util.tree_map_with_path(spec, tree)
        return specs

    def _parts(self, axes: Axes, devices: int) -> int:
        names = (axes,) if isinstance(axes, str) else axes or ()
        return math.prod(self.mesh_shape(devices)[name] for name in names)


LAYOUTS = {
    "single": Layout(("device",), needs=()),
    "data": Layout(("data",), batch="data"),
    "tensor": Layout(("model",), model="model"),
    # The compiler may gather the weights or move the activations to them.
    "fsdp": Layout(("data",), batch="data", weights="data", needs=(ANY_COLLECTIVE,)),
    "2d": Layout(("data", "model"), batch="data", model="model"),
    "2d-transposed": Layout(("model", "data"), batch="data", model="model", weights="data"),
    "3d": Layout(("replica", "data", "model"), ("replica", "data"), "model", "data"),
    "shard-map": Layout(("data",), batch="data", manual=True),
}


def on_mesh(mesh: Mesh, specs: Any) -> Any:
    return jax.tree.map(
        lambda spec: NamedSharding(mesh, spec), specs, is_leaf=lambda node: isinstance(node, P)
    )


def fitted(meshes: Collection[tuple[Layout, int]], **settings: Any) -> Problem:
    """Returns a problem whose batch and width are rounded up to shard evenly on these meshes."""
    rows = Problem.micro_batches * math.lcm(*(layout.row_multiple(n) for layout, n in meshes))
    columns = math.lcm(*(layout.width_multiple(n) for layout, n in meshes))
    batch, width = -(-Problem.batch // rows) * rows, -(-Problem.width // columns) * columns
    return Problem(batch=batch, width=width, **settings)
