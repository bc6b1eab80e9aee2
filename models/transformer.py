"""A small language model with tied embeddings, dropout, rematerialisation and gradient clipping."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomm.models import attention
from jaxcomm.models.attention import LENGTH, WIDTH
from jaxcomm.models.problem import Array, Tree
from jaxcomm.models.stack import Layer, Pullback

_VOCABULARY, _HEADS = 48, 2
_KEPT = 0.75  # by dropout
_EPSILON = 2.0**-10
_STEP = 0.25  # the norm of an update, to which every gradient is scaled


def _normed(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + _EPSILON)


def _normed_by_hand(x: Array) -> tuple[Array, Any]:
    scale = (np.mean(x * x, -1, keepdims=True) + _EPSILON) ** -0.5
    y = x * scale
    return y, lambda grad: scale * (grad - y * np.mean(grad * y, -1, keepdims=True))


@functools.partial(jax.jit, static_argnums=1)
def _kept(seed: jax.Array | Array, shape: tuple[int, ...]) -> jax.Array:
    # Other generators may draw other bits on another mesh.
    key = jax.random.wrap_key_data(jnp.asarray(seed), impl="threefry2x32")
    return jax.random.bits(key, shape, np.uint32) < np.uint32(_KEPT * 2**32)


def _over_tokens(a: Array, b: Array) -> Array:
    return a.reshape(-1, a.shape[-1]).T @ b.reshape(-1, b.shape[-1])


class _Rematerialised(ABC):
    """A layer whose backward pass computes the forward pass again, with its random numbers."""

    @abstractmethod
    def apply(self, params: Tree, x: jax.Array, *seeds: jax.Array) -> jax.Array: ...

    def forward(self, params: Tree, x: jax.Array, *seeds: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return self.apply(params, x, *seeds)

    def backward(
        self, params: Tree, x: jax.Array, grad: jax.Array, *seeds: jax.Array
    ) -> tuple[Tree, jax.Array]:
        def objective(params: Tree, x: jax.Array) -> jax.Array:
            return self.objective(jax.checkpoint(self.forward)(params, x, *seeds), grad)

        grads: tuple[Tree, jax.Array] = jax.grad(objective, (0, 1))(params, x)
        return grads

    def objective(self, output: jax.Array, grad: jax.Array) -> jax.Array:
        return jnp.sum(output * grad)


@dataclass(frozen=True)
class _Embedding(_Rematerialised):
    name = "embedding"

    def apply(self, params: Tree, x: jax.Array, *seeds: jax.Array) -> jax.Array:
        return jnp.asarray(params["embedding"][x.astype(jnp.int32)])

    def by_hand(self, params: Tree, x: Array, *seeds: Array) -> tuple[Array, Pullback]:
        chosen = np.eye(_VOCABULARY)[x.astype(int)]
        return chosen @ params["embedding"], lambda g: ({"embedding": _over_tokens(chosen, g)}, x)


@dataclass(frozen=True)
class _Block(_Rematerialised):
    name = "Transformer block"

    def apply(self, params: Tree, x: jax.Array, *seeds: jax.Array) -> jax.Array:
        x += jnp.where(_kept(seeds[0], x.shape), attention.attend(params, _normed(x)), 0) / _KEPT
        return jnp.asarray(x + jnp.tanh(_normed(x) @ params["up"]) @ params["down"])

    def by_hand(self, params: Tree, x: Array, *seeds: Array) -> tuple[Array, Pullback]:
        mask = np.asarray(_kept(seeds[0], x.shape)) / _KEPT
        first, through_first = _normed_by_hand(x)
        attended, through_attention = attention.by_hand(params, first)
        middle = x + attended * mask
        second, through_second = _normed_by_hand(middle)
        inner = np.tanh(second @ params["up"])

        def pullback(grad: Array) -> tuple[Tree, Array]:
            d_inner = grad @ params["down"].T * (1 - inner**2)
            d_middle = grad + through_second(d_inner @ params["up"].T)
            grads, d_first = through_attention(d_middle * mask)
            grads |= {"up": _over_tokens(second, d_inner), "down": _over_tokens(inner, grad)}
            return grads, d_middle + through_first(d_first)

        return middle + inner @ params["down"], pullback


@dataclass(frozen=True)
class _Head(_Rematerialised):
    name = "output layer"

    def apply(self, params: Tree, x: jax.Array, *seeds: jax.Array) -> jax.Array:
        return jnp.asarray(_normed(x) @ params["embedding"].T)

    def objective(self, output: jax.Array, grad: jax.Array) -> jax.Array:
        targets = jax.nn.one_hot(grad.astype(jnp.int32), _VOCABULARY)
        return -jnp.sum(jax.nn.log_softmax(output) * targets)

    def by_hand(self, params: Tree, x: Array, *seeds: Array) -> tuple[Array, Pullback]:
        normed, through_norm = _normed_by_hand(x)
        logits = normed @ params["embedding"].T

        def pullback(targets: Array) -> tuple[Tree, Array]:
            odds = np.exp(logits)
            grad = odds / odds.sum(-1, keepdims=True) - np.eye(_VOCABULARY)[targets.astype(int)]
            grads = {"embedding": _over_tokens(grad, normed)}
            return grads, through_norm(grad @ params["embedding"])

        return logits, pullback


@dataclass
class Transformer:
    seed: int
    depth: int  # with the embedding and the output layer
    rows: int  # of a micro-batch

    exact, tied, clips = False, True, True

    @property
    def layers(self) -> list[Layer]:
        return [_Embedding(), *[_Block()] * (self.depth - 2), _Head()]

    @property
    def hidden(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.rows, LENGTH, WIDTH), np.float32)

    def params(self, layer: int) -> Tree:
        layer %= self.depth - 1  # the last is the first
        random = np.random.default_rng([self.seed, 0, layer])

        def gaussian(rows: int, columns: int) -> Array:
            return random.normal(0, WIDTH**-0.5, (rows, columns)).astype(np.float32)

        if layer == 0:
            return {"embedding": gaussian(_VOCABULARY, WIDTH)}
        dense = {"up": gaussian(WIDTH, 2 * WIDTH), "down": gaussian(2 * WIDTH, WIDTH)}
        return attention.make_params(random, _HEADS) | dense

    def batch(self, step: int, micro_batch: int) -> tuple[Array, Array]:
        random = np.random.default_rng([self.seed, 1, step, micro_batch])
        x, y = random.integers(_VOCABULARY, size=(2, self.rows, LENGTH)).astype(np.float32)
        return x, y

    def seeds(self, step: int, micro_batch: int, layer: int) -> tuple[Array, ...]:
        return (np.random.SeedSequence([self.seed, step, micro_batch, layer]).generate_state(2),)

    @staticmethod
    def update(params: Tree, grads: Tree, squared_norm: Any) -> Tree:
        return {n: params[n] - _STEP * grads[n] * jax.lax.rsqrt(squared_norm) for n in params}

    @staticmethod
    def update_by_hand(param: Array, grad: Array, squared_norm: float) -> Array:
        return np.asarray(param - _STEP * grad / np.sqrt(squared_norm))
