"""Meshes, seeded data and the small network that several samples train."""

from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding


def make_mesh(kind: AxisType = AxisType.Auto, /, **sizes: int) -> Mesh:
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=(kind,) * len(sizes))


def put(tree: Any, mesh: Mesh, spec: Any) -> Any:
    return jax.device_put(tree, NamedSharding(mesh, spec))


class Data:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def normal(self, *shape: int, dtype: Any = jnp.float32) -> Any:
        return self.rng.standard_normal(shape).astype(dtype)

    def weight(self, *shape: int, dtype: Any = jnp.float32) -> Any:
        return (self.normal(*shape) / np.sqrt(shape[-2])).astype(dtype)

    def ints(self, high: int, *shape: int) -> Any:
        return self.rng.integers(high, size=shape, dtype=np.int32)

    def padding_mask(self, rows: int, length: int) -> Any:
        return np.arange(length) <= self.ints(length, rows, 1)

    def mlp(self, *widths: int) -> Any:
        return [{"w": self.weight(i, o), "b": 0.1 * self.normal(o)} for i, o in pairwise(widths)]


def mlp(params: Any, x: Any) -> Any:
    for layer in params[:-1]:
        x = jax.nn.gelu(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def mse(params: Any, x: Any, y: Any) -> Any:
    return jnp.mean((mlp(params, x) - y) ** 2)


def rms_norm(x: Any) -> Any:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(x.dtype)
