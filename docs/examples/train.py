"""Trains a linear model on every device, with a slip that the loss curve does not show."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("data",))


def on_each_device(weights: jax.Array, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(weights)
    gradient = jax.lax.psum(gradient, "data")
    return weights - 0.01 * gradient, jax.lax.pmean(loss, "data")


@jax.jit
def train_step(weights: jax.Array, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    specs = (P(), P("data"), P("data"))
    step = jax.shard_map(on_each_device, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False)
    return step(weights, x, y)


random = np.random.default_rng(0)
weights = jnp.ones(16)
for _ in range(1000):
    x = random.normal(size=(64, 16)).astype(np.float32)
    weights, loss = train_step(weights, jnp.asarray(x), jnp.asarray(x[:, 0]))
    print(f"loss {loss:.4f}")
