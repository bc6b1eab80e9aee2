"""A mixture-of-experts layer, its data, and its gradients by hand in float64 NumPy.

The routes are part of the data, and give each expert equally many tokens from each group. With
learned routes, a near tie could validly send a token elsewhere on other hardware.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomm.models.problem import Array, Tree, as_float64

WIDTH, HIDDEN = 32, 64
_TOKENS_PER_GROUP = 64


def make_data(seed: int, experts: int) -> Tree:
    """Makes as many token groups as experts. `routes` orders each group's tokens by expert."""
    random, tokens = (
        np.random.default_rng([seed, experts]),
        -(-_TOKENS_PER_GROUP // experts) * experts,
    )

    def gaussian(scale: float, *shape: int) -> Array:
        return (scale * random.standard_normal((experts, *shape))).astype(np.float32)

    params = {
        "gate": gaussian(WIDTH**-0.5, WIDTH, 1),
        "up": gaussian(WIDTH**-0.5, WIDTH, HIDDEN),
        "down": gaussian(HIDDEN**-0.5, HIDDEN, WIDTH),
    }
    routes = np.array([random.permutation(tokens) for _ in range(experts)], np.int32)
    x, y = (gaussian(1, tokens, WIDTH) for _ in range(2))
    return {"params": params, "x": x, "y": y, "routes": routes}


def layer(params: Tree, x: jax.Array, routes: jax.Array, axis: str | None = None) -> jax.Array:
    """Applies the layer. Under shard_map over `axis`, a device has one group and one expert."""
    experts = len(params["up"]) * (jax.lax.psum(1, axis) if axis else 1)
    sent = jnp.take_along_axis(x, routes[..., None], 1).reshape(len(x), experts, -1, WIDTH)
    tokens = jax.lax.all_to_all(sent, axis, 1, 0, tiled=True) if axis else sent
    answers = jnp.tanh(tokens @ params["up"]) @ params["down"] * jnp.tanh(tokens @ params["gate"])
    returned = jax.lax.all_to_all(answers, axis, 0, 1, tiled=True) if axis else answers
    return jnp.take_along_axis(returned.reshape(x.shape), jnp.argsort(routes)[..., None], 1)


def reference(data: Tree) -> Tree:
    params, x, y = (as_float64(data[name]) for name in ("params", "x", "y"))
    expert_of = np.argsort(data["routes"]) // (x.shape[1] // len(x))
    output, grads = np.zeros_like(x), {name: np.zeros_like(each) for name, each in params.items()}
    for expert in range(len(x)):
        own = expert_of == expert
        tokens, down = x[own], params["down"][expert]
        hidden, gate = (np.tanh(tokens @ params[name][expert]) for name in ("up", "gate"))
        output[own] = hidden @ down * gate
        delta = 2 * (output[own] - y[own]) / y.size
        d_gate = (delta * (hidden @ down)).sum(-1, keepdims=True)
        grads["gate"][expert] = tokens.T @ (d_gate * (1 - gate**2))
        grads["down"][expert] = hidden.T @ (delta * gate)
        grads["up"][expert] = tokens.T @ ((delta * gate) @ down.T * (1 - hidden**2))
    return {"output": output, "loss": np.mean((output - y) ** 2), "grads": grads}
