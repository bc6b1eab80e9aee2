"""Programs in the older style of pmap, with a leading device axis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from tools.benchmark.samples.common import Data, mlp, mse
from tools.benchmark.samples.sample import Sample


def pmap_training() -> Sample:
    data, tx = Data(40), optax.rmsprop(1e-2)
    params = data.mlp(8, 16, 4)

    def step(params: Any, state: Any, x: Any, y: Any) -> Any:
        loss, grads = jax.value_and_grad(mse)(params, x, y)
        updates, state = tx.update(lax.pmean(grads, "batch"), state)
        return optax.apply_updates(params, updates), state, lax.pmean(loss, "batch")

    replicated = jax.tree.map(lambda a: np.stack([a] * 8), (params, tx.init(params)))
    args = (*replicated, data.normal(8, 4, 8), data.normal(8, 4, 4))
    return Sample(jax.pmap(step, axis_name="batch"), args, None)


def pmap_evaluation() -> Sample:
    data = Data(41)

    def confusion(params: Any, x: Any, labels: Any) -> Any:
        cells = 4 * labels + mlp(params, x).argmax(-1)
        return lax.psum(jnp.bincount(cells, length=16).reshape(4, 4), "devices")

    fn = jax.pmap(confusion, "devices", in_axes=(None, 0, 0), out_axes=None)
    return Sample(fn, (data.mlp(8, 16, 4), data.normal(8, 6, 8), data.ints(4, 8, 6)), None)


def pmap_monte_carlo() -> Sample:
    def option_price(keys: Any) -> Any:
        shocks = jax.vmap(lambda key: jax.random.normal(key, (12,)))(keys)
        paths = 100 * jnp.exp(jnp.cumsum(0.002 + 0.05 * shocks, -1))
        payoff = jnp.maximum(paths.mean(-1) - 100, 0)
        return lax.psum(payoff.sum(), "i") / (len(keys) * lax.psum(1, "i"))

    keys = jax.random.split(jax.random.PRNGKey(42), (8, 16))
    return Sample(jax.pmap(option_price, "i"), (keys,), None)
