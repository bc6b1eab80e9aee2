"""What a pipeline needs of a model, and that model's training in float64 NumPy, in one piece."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np

from jaxcomm.models.problem import Array, Tree, as_float64

# Takes the gradient of a layer's output, and returns those of its parameters and of its input.
Pullback = Callable[[Array], tuple[Tree, Array]]


class Layer(Protocol):
    """Pure functions of one layer. Equal layers share their compiled programs."""

    @property
    def name(self) -> str: ...

    def forward(self, params: Tree, x: jax.Array, *seeds: jax.Array) -> jax.Array: ...

    def backward(
        self, params: Tree, x: jax.Array, grad: jax.Array, *seeds: jax.Array
    ) -> tuple[Tree, jax.Array]:
        """Returns both gradients. The last layer gets the targets in place of `grad`."""

    def by_hand(self, params: Tree, x: Array, *seeds: Array) -> tuple[Array, Pullback]: ...


class Stack(Protocol):
    """Layers in a row, with their data and their optimiser. Arrays have examples as their rows."""

    exact: bool  # no operation rounds
    tied: bool  # the first and the last layer have the same parameters
    clips: bool  # the update needs the norm of all gradients

    @property
    def layers(self) -> Sequence[Layer]: ...

    @property
    def hidden(self) -> jax.ShapeDtypeStruct:
        """Returns the type of what passes between layers."""

    def params(self, layer: int) -> Tree: ...

    def batch(self, step: int, micro_batch: int) -> tuple[Array, Array]:
        """Returns the inputs and the targets, in the number type of `hidden`."""

    def seeds(self, step: int, micro_batch: int, layer: int) -> tuple[Array, ...]: ...

    @staticmethod
    def update(params: Tree, grads: Tree, squared_norm: Any) -> Tree: ...

    @staticmethod
    def update_by_hand(param: Array, grad: Array, squared_norm: float) -> Array: ...


@dataclass(frozen=True)
class Step:
    """The right values of one step. Cut n lies before layer n, and the last after all layers."""

    activations: list[list[Array]]  # by micro-batch and cut
    gradients: list[list[Array]]  # likewise; at the last cut, the targets
    states: list[Tree]  # by layer: its summed "grads", and its "params" after the update


def train(model: Stack, steps: int, micro_batches: int) -> list[Step]:
    params = [as_float64(model.params(layer)) for layer in range(len(model.layers))]
    trained = []
    for step in range(steps):
        grads = [{name: np.zeros_like(leaf) for name, leaf in own.items()} for own in params]
        passes = [_both_ways(model, params, grads, step, each) for each in range(micro_batches)]
        if model.tied:
            grads[0] = grads[-1] = {name: grads[0][name] + grads[-1][name] for name in grads[0]}
        squares = sum(np.sum(leaf**2) for own in grads[model.tied :] for leaf in own.values())
        params = [
            {name: model.update_by_hand(own[name], grad[name], squares) for name in own}
            for own, grad in zip(params, grads, strict=True)
        ]
        states = [{"grads": g, "params": p} for g, p in zip(grads, params, strict=True)]
        trained.append(Step([each[0] for each in passes], [each[1] for each in passes], states))
    return trained


def _both_ways(
    model: Stack, params: list[Tree], sums: list[Tree], step: int, micro_batch: int
) -> tuple[list[Array], list[Array]]:
    x, targets = map(as_float64, model.batch(step, micro_batch))
    activations, gradients, pullbacks = [x], [targets], []
    for number, layer in enumerate(model.layers):
        x, pullback = layer.by_hand(params[number], x, *model.seeds(step, micro_batch, number))
        activations.append(x)
        pullbacks.append(pullback)
    for pullback, total in zip(pullbacks[::-1], sums[::-1], strict=True):
        grads, gradient = pullback(gradients[0])
        gradients.insert(0, gradient)
        for name in total:
            total[name] += grads[name]
    return activations, gradients
