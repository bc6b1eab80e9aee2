"""A case given as shapes: a train step like Llama 3 70B's, with Adam, sharded over 64 cards."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

LAYERS, WIDTH, INNER, HEADS, LENGTH, WORDS = 80, 8192, 28672, 64, 2048, 128256
MESH = {"fsdp": 16, "tp": 4}

_UP, _DOWN = P(None, "fsdp", "tp"), P(None, "tp", "fsdp")
_MATRICES = {
    "q": (WIDTH, WIDTH, _UP),
    "k": (WIDTH, WIDTH // 8, _UP),
    "v": (WIDTH, WIDTH // 8, _UP),
    "o": (WIDTH, WIDTH, _DOWN),
    "gate": (WIDTH, INNER, _UP),
    "up": (WIDTH, INNER, _UP),
    "down": (INNER, WIDTH, _DOWN),
}
_SPECS = {"words": P("tp", "fsdp"), "layers": {name: m[2] for name, m in _MATRICES.items()}}
IN_SPECS = ((_SPECS,) * 3, P("fsdp"))
OUT_SPECS = ((_SPECS,) * 3, P())


def make_args() -> tuple[Any, jax.ShapeDtypeStruct]:
    layers = {n: jax.ShapeDtypeStruct((LAYERS, *m[:2]), jnp.float32) for n, m in _MATRICES.items()}
    weights = {"words": jax.ShapeDtypeStruct((WORDS, WIDTH), jnp.float32), "layers": layers}
    return (weights,) * 3, jax.ShapeDtypeStruct((MESH["fsdp"], LENGTH), jnp.int32)


def _norm(x: jax.Array) -> jax.Array:
    x = jax.lax.with_sharding_constraint(x, P("fsdp"))
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


def _layer(x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
    w, h = jax.tree.map(lambda each: each.astype(x.dtype), weights), _norm(x)
    q, k, v = ((h @ w[name]).reshape(*x.shape[:2], -1, WIDTH // HEADS) for name in "qkv")
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w["o"]
    h = _norm(x)
    return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], None


def _loss(weights: Any, tokens: jax.Array) -> jax.Array:
    words = weights["words"].astype(jnp.bfloat16)
    x, _ = jax.lax.scan(jax.checkpoint(_layer), words[tokens], weights["layers"])
    scores = jax.nn.log_softmax((_norm(x) @ words.T).astype(jnp.float32))
    return -jnp.mean(jnp.sum(scores * jax.nn.one_hot(jnp.roll(tokens, -1, 1), WORDS), -1))


def _step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
    weights, mean, square = state
    loss, grads = jax.value_and_grad(_loss)(weights, tokens)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
    square = jax.tree.map(lambda s, g: 0.95 * s + 0.05 * g * g, square, grads)
    weights = jax.tree.map(lambda w, m, s: w - 1e-4 * m / (s**0.5 + 1e-8), weights, mean, square)
    return (weights, mean, square), loss


fn = jax.jit(_step, donate_argnums=0)
