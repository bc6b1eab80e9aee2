"""An MLP that trains in whole numbers modulo 31, so that it stays exact at any depth and step.

Activations, their gradients and weights lie between -15 and 15, which even bfloat16 holds. Sums
of their products fit float32 in any order. The loss is the output's product with the targets.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomm.models.problem import Array, Tree
from jaxcomm.models.stack import Pullback

_MODULUS = 31
_LARGEST = _MODULUS // 2


def _reduced(x: jax.Array) -> jax.Array:
    return x - _MODULUS * jnp.round(x * (1 / _MODULUS))


def _reduced_by_hand(x: Array) -> Array:
    return np.asarray((x + _LARGEST) % _MODULUS - _LARGEST)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    # The operands fit TF32, so "high" lets float32 use a GPU's tensor cores.
    return jnp.dot(a, b.astype(a.dtype), precision="high", preferred_element_type=jnp.float32)


@dataclass(frozen=True)
class _Dense:
    name = "dense layer"

    def forward(self, params: Tree, x: jax.Array, *seeds: jax.Array) -> jax.Array:
        return _reduced(_product(x, params["kernel"]) + params["bias"][None]).astype(x.dtype)

    def backward(
        self, params: Tree, x: jax.Array, grad: jax.Array, *seeds: jax.Array
    ) -> tuple[Tree, jax.Array]:
        grads = {"kernel": _product(x.T, grad), "bias": grad.astype(jnp.float32).sum(0)}
        return grads, _reduced(_product(grad, params["kernel"].T)).astype(x.dtype)

    def by_hand(self, params: Tree, x: Array, *seeds: Array) -> tuple[Array, Pullback]:
        def pullback(grad: Array) -> tuple[Tree, Array]:
            grads = {"kernel": x.T @ grad, "bias": grad.sum(0)}
            return grads, _reduced_by_hand(grad @ params["kernel"].T)

        return _reduced_by_hand(x @ params["kernel"] + params["bias"]), pullback


@dataclass
class ModularMlp:
    seed: int
    depth: int
    rows: int  # of a micro-batch
    width: int = 64
    dtype: str = "float32"  # of activations and their gradients; parameters stay float32

    exact, tied, clips = True, False, False

    @property
    def layers(self) -> list[_Dense]:
        return [_Dense()] * self.depth

    @property
    def hidden(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.rows, self.width), jnp.dtype(self.dtype))

    def params(self, layer: int) -> Tree:
        values = self._draw((0, layer), (self.width + 1, self.width)).astype(np.float32)
        return {"kernel": values[1:], "bias": values[0]}

    def batch(self, step: int, micro_batch: int) -> tuple[Array, Array]:
        x, y = self._draw((1, step, micro_batch), (2, *self.hidden.shape)).astype(self.hidden.dtype)
        return x, y

    def seeds(self, step: int, micro_batch: int, layer: int) -> tuple[Array, ...]:
        return ()

    @staticmethod
    def update(params: Tree, grads: Tree, squared_norm: Any) -> Tree:
        return {name: _reduced(params[name] - grads[name]) for name in params}

    @staticmethod
    def update_by_hand(param: Array, grad: Array, squared_norm: float) -> Array:
        return _reduced_by_hand(param - grad)

    def _draw(self, stream: tuple[int, ...], shape: tuple[int, ...]) -> Array:
        random = np.random.default_rng([self.seed, *stream])
        return random.integers(-_LARGEST, _LARGEST + 1, shape, np.int8)
