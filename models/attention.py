"""A causal multi-head attention block, its data, and its gradients by hand in float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomm.models.problem import Array, Tree, as_float64
from jaxcomm.models.stack import Pullback

LENGTH, WIDTH, HEAD_WIDTH = 32, 64, 16
_SCALE = HEAD_WIDTH**-0.5
_CAUSAL = np.tril(np.ones((LENGTH, LENGTH), bool))


def make_params(random: np.random.Generator, heads: int) -> Tree:
    params = {name: _gaussian(random, WIDTH**-0.5, heads, WIDTH, HEAD_WIDTH) for name in "qkv"}
    params["out"] = _gaussian(random, (heads * HEAD_WIDTH) ** -0.5, heads, HEAD_WIDTH, WIDTH)
    return params


def make_data(seed: int, batch: int, heads: int) -> Tree:
    random = np.random.default_rng([seed, batch, heads])
    params = make_params(random, heads)
    x, y = (_gaussian(random, 1, batch, LENGTH, WIDTH) for _ in range(2))
    return {"params": params, "x": x, "y": y}


def _gaussian(random: np.random.Generator, scale: float, *shape: int) -> Array:
    return (scale * random.standard_normal(shape)).astype(np.float32)


def attend(params: Tree, x: jax.Array) -> jax.Array:
    q, k, v = (jnp.einsum("btd,hdk->bhtk", x, params[name]) for name in "qkv")
    scores = jnp.where(_CAUSAL, jnp.einsum("bhtk,bhsk->bhts", q, k) * _SCALE, -jnp.inf)
    return jnp.einsum("bhtk,hkd->btd", jax.nn.softmax(scores) @ v, params["out"])


def by_hand(params: Tree, x: Array) -> tuple[Array, Pullback]:
    rows = x[:, None]  # by example and head
    q, k, v = (rows @ params[name] for name in "qkv")
    weights = np.exp(q @ _flipped(k) * _SCALE) * _CAUSAL
    weights /= weights.sum(-1, keepdims=True)
    mixed = weights @ v

    def pullback(grad: Array) -> tuple[Tree, Array]:
        d_output = grad[:, None]
        d_mixed = d_output @ _flipped(params["out"])
        d_weights = d_mixed @ _flipped(v)
        d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdims=True)) * _SCALE
        deltas = {"q": d_scores @ k, "k": _flipped(d_scores) @ q, "v": _flipped(weights) @ d_mixed}
        grads = {name: (_flipped(rows) @ delta).sum(0) for name, delta in deltas.items()}
        grads["out"] = (_flipped(mixed) @ d_output).sum(0)
        return grads, np.sum([deltas[name] @ _flipped(params[name]) for name in "qkv"], (0, 2))

    return (mixed @ params["out"]).sum(1), pullback


def reference(data: Tree) -> Tree:
    params, x, y = (as_float64(data[name]) for name in ("params", "x", "y"))
    output, pullback = by_hand(params, x)
    grads, _ = pullback(2 * (output - y) / y.size)
    return {"output": output, "loss": np.mean((output - y) ** 2), "grads": grads}


def _flipped(matrices: Array) -> Array:
    return np.swapaxes(matrices, -1, -2)
