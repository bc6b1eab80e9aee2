"""Trains a small network from a fixed seed, with its batch split over every device."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

by_rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))


@jax.jit
def train_step(weights: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((jnp.tanh(x @ w) - x) ** 2))(weights)
    return weights - 0.5 * gradient, loss


random = np.random.default_rng(0)
weights = jax.random.normal(jax.random.key(0), (16, 16)) / 4
for _ in range(1000):
    batch = jax.device_put(random.normal(size=(64, 16)).astype(np.float32), by_rows)
    weights, loss = train_step(weights, batch)
    print(f"loss {loss:.4f}")
