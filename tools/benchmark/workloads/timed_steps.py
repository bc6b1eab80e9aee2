"""Six steps that each take several milliseconds, and so are long enough for the gate to time."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


@jax.jit
def train_step(weights: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((jnp.tanh(x @ w) - x) ** 2))(weights)
    return weights - gradient, loss


if __name__ == "__main__":
    mesh, random = Mesh(np.array(jax.devices()), ("data",)), np.random.default_rng(0)
    weights, rows = (random.normal(size=(n, 256)).astype(np.float32) / 16 for n in (256, 2048))
    state = jax.device_put(weights, NamedSharding(mesh, P()))
    for _ in range(6):
        state, _ = train_step(state, jax.device_put(rows, NamedSharding(mesh, P("data"))))
