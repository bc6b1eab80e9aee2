"""Train steps as users write them, on which jaxcomm.verify must raise no alarm."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P

MESH = {"data": 4, "model": 2}
_VOCABULARY, _WIDTH = 64, 64


class _Transformer(nn.Module):
    dtype: Any
    layers: int = 2

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(_VOCABULARY, _WIDTH, dtype=self.dtype)(tokens)
        for _ in range(self.layers):
            attention = nn.MultiHeadDotProductAttention(4, dtype=self.dtype)
            x += attention(nn.LayerNorm(dtype=self.dtype)(x), mask=nn.make_causal_mask(tokens))
            hidden = nn.Dense(4 * _WIDTH, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))
            x += nn.Dense(_WIDTH, dtype=self.dtype)(nn.gelu(hidden))
        return nn.Dense(_VOCABULARY, dtype=self.dtype)(x)


class _ReluNetwork(nn.Module):
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(3):
            x = nn.relu(nn.Dense(2 * _WIDTH, dtype=self.dtype)(x))
        return nn.Dense(_VOCABULARY, dtype=self.dtype)(x)


@dataclass(frozen=True)
class Model:
    module: Callable[[Any], nn.Module]
    inputs: Callable[[np.random.Generator], Any]

    def arguments(self, dtype: str, seed: int) -> tuple[Any, ...]:
        """The state, the inputs, their labels, and each example's weight in the loss."""
        random, module = np.random.default_rng(seed), self.module(dtype)
        x = self.inputs(random)
        params = _initialiser(module)(jax.random.key(seed), x)
        state = TrainState.create(apply_fn=module.apply, params=params, tx=optax.adam(1e-3))
        labels = random.integers(_VOCABULARY, size=x.shape[: 1 + (x.dtype.kind == "i")])
        return state, x, labels, np.ones(labels.shape, np.float32)


@functools.cache
def _initialiser(module: nn.Module) -> Any:
    return jax.jit(module.init)


MODELS = {
    "Transformer": Model(_Transformer, lambda random: random.integers(_VOCABULARY, size=(8, 16))),
    "ReLU network": Model(_ReluNetwork, lambda r: r.standard_normal((128, _WIDTH), np.float32)),
}


def train_step(state: TrainState, x: jax.Array, labels: jax.Array, weights: jax.Array) -> Any:
    def loss(params: Any) -> Any:
        logits = state.apply_fn(params, x).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return (losses * weights).mean(), logits.argmax(-1)

    (value, guesses), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads), {"loss": value, "guesses": guesses}


def specs(state: TrainState) -> tuple[Any, ...]:
    """Data-parallel, with every matrix split over the model axis."""
    of_state = jax.tree.map(lambda leaf: P("model") if np.ndim(leaf) > 1 else P(), state)
    return of_state, P("data"), P("data"), P("data")
