"""The end of a step: the sums that cross between stages, and each layer's update."""

import functools
from collections.abc import Callable, Iterable
from itertools import combinations, islice
from typing import Any

import jax
import jax.numpy as jnp

from jaxcomm.checks.programs.pipeline.links import Links
from jaxcomm.checks.programs.pipeline.stage import Stage
from jaxcomm.core.task import Link, link
from jaxcomm.device.transport.interface import Message
from jaxcomm.models.problem import Tree
from jaxcomm.models.stack import Stack

_Shape = tuple[int, ...]


class Updates:
    def __init__(
        self, links: Links, model: Stack, homes: dict[int, int], stages: dict[int, Stage]
    ) -> None:
        """`homes` has the stage of every layer, and `stages` those of this process."""
        self._links, self._model, self._homes, self._stages = links, model, homes, stages
        self._tied = (0, len(homes) - 1) if model.tied else ()
        self._tied_shapes = {n: x.shape for n, x in model.params(0).items()} if model.tied else {}

    @property
    def boundaries(self) -> list[Link]:
        return self._between(self._homes if self._model.clips else self._tied)

    def apply(self, params: dict[int, Tree], sums: dict[int, Tree]) -> dict[int, Tree]:
        """Queues the updates. Returns each layer's gradients and new parameters."""
        grads, states = sums | self._summed_across_meshes(sums), {}
        squares = self._squares(grads) if self._model.clips else {}
        for layer, own in params.items():
            update = functools.partial(_updated, self._model.update)
            operands = (own, grads[layer], squares.get(self._homes[layer], []))
            new = self._run("update", layer, update, own, *operands)
            states[layer] = {"grads": grads[layer], "params": new}
        return states

    def _summed_across_meshes(self, sums: dict[int, Tree]) -> dict[int, Tree]:
        own = [layer for layer in self._tied if layer in sums]
        parts = {
            name: self._shared({n: sums[n][name] for n in own}, self._tied, shape)
            for name, shape in self._tied_shapes.items()
        }
        at_home = {n: {name: parts[name][self._homes[n]] for name in parts} for n in own}
        return {n: self._run("tied sum", n, _sums, sums[n], at_home[n]) for n in own}

    def _squares(self, grads: dict[int, Tree]) -> dict[int, list[jax.Array]]:
        counted = [layer for layer in self._homes if layer not in self._tied[1:]]
        own = {
            n: self._run("norm", n, _squared, self._stages[self._homes[n]].whole, grads[n])
            for n in counted
            if n in grads
        }
        return self._shared(own, counted, (1,), among=self._homes)

    def _shared(
        self,
        own: dict[int, jax.Array],
        layers: Iterable[int],
        shape: _Shape,
        among: Iterable[int] = (),
    ) -> dict[int, list[jax.Array]]:
        """Sends each layer's replicated array to the others' stages. Returns all, by stage."""
        layers, meshes = list(layers), self._links.stages
        held = {(self._homes[layer], layer): array for layer, array in own.items()}
        for ends in self._between(among or layers):
            if self._stages.keys().isdisjoint(ends):
                continue
            sent = [(a, b, n) for a, b in (ends, ends[::-1]) for n in layers if self._homes[n] == a]
            messages = []
            for a, b, layer in sent:
                replicas = self._stages[a].buffers(own[layer]) if layer in own else None
                for place, device in enumerate(meshes[b]):
                    source = place % len(meshes[a])
                    array = replicas[source] if replicas else None
                    messages.append(Message(meshes[a][source], device, shape, "float32", array))
            arrived = iter(self._links.post(ends, messages))
            for _, b, layer in sent:
                if copies := [x for x in islice(arrived, len(meshes[b])) if x is not None]:
                    join = jax.make_array_from_single_device_arrays
                    held[b, layer] = join(shape, self._stages[b].whole, copies)
        return {s: [held[s, n] for n in layers if (s, n) in held] for s in self._stages}

    def _between(self, layers: Iterable[int]) -> list[Link]:
        return [link(*ends) for ends in combinations(sorted({self._homes[n] for n in layers}), 2)]

    def _run(self, what: str, layer: int, function: Callable[..., Any], *rest: Any) -> Any:
        name = f"{what} of the {self._model.layers[layer].name}"
        return self._stages[self._homes[layer]].run(name, function, *rest)


def _updated(update: Callable[..., Tree], params: Tree, grads: Tree, squares: list[Any]) -> Tree:
    return update(params, grads, sum(part[0] for part in squares))


def _sums(parts: dict[str, list[jax.Array]]) -> Tree:
    return {name: sum(own) for name, own in parts.items()}


def _squared(grads: Tree) -> jax.Array:
    return jnp.stack([jnp.sum(leaf * leaf) for leaf in grads.values()]).sum(keepdims=True)
