"""Holds copies, products, a sharded gradient and a sum over all GPUs against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

devices = jax.devices("gpu")
random = np.random.default_rng(0)
x, w = random.normal(size=(32 * len(devices), 64)), random.normal(size=(64, 48)) / 8
x, w = x.astype(np.float32), w.astype(np.float32)

np.testing.assert_array_equal(jax.device_put(jax.device_put(x, devices[0]), devices[-1]), x)

exact = x.astype(np.float64) @ w
np.testing.assert_allclose(jnp.dot(x, w, precision="highest"), exact, atol=1e-5)
np.testing.assert_allclose(jnp.dot(x, w), exact, atol=1e-2)  # TF32

rows = jax.device_put(x, NamedSharding(Mesh(np.array(devices), ("data",)), P("data")))
gradient = jax.jit(jax.grad(lambda w, x: jnp.tanh(jnp.dot(x, w, precision="highest")).sum()))(
    w, rows
)
for shard in gradient.addressable_shards:
    np.testing.assert_allclose(shard.data, x.T @ (1 - np.tanh(exact) ** 2), atol=1e-4)

np.testing.assert_allclose(rows.sum(0), x.sum(0), atol=1e-4)
print(f"JAX {jax.__version__} is right on {len(devices)} x {devices[0].device_kind}")
