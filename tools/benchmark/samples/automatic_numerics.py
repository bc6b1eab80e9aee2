"""Solvers, linear algebra and statistics that the compiler partitions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tools.benchmark.samples.common import Data, make_mesh, put
from tools.benchmark.samples.sample import Sample


def conjugate_gradient() -> Sample:
    data = Data(10)

    def solve(a: Any, b: Any) -> Any:
        def body(state: Any) -> Any:
            x, r, p, rr, i = state
            ap = a @ p
            alpha = rr / (p @ ap)
            x, r = x + alpha * p, r - alpha * ap
            return x, r, r + (r @ r) / rr * p, r @ r, i + 1

        start = (jnp.zeros_like(b), b, b, b @ b, 0)
        return lax.while_loop(lambda s: (s[3] > 1e-8) & (s[4] < 100), body, start)[0]

    m = data.weight(64, 64)
    args = (m @ m.T + np.eye(64, dtype=np.float32), data.normal(64))
    return Sample(solve, args, {"rows": 8}, (P("rows"), P("rows")))


def ridge_regression() -> Sample:
    data = Data(11)

    def fit(x: Any, y: Any) -> Any:
        x = x - x.mean(0)
        gram = x.T @ x + 0.1 * jnp.eye(x.shape[1])
        w = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(gram), x.T @ y)
        return w, y - x @ w, jnp.linalg.eigvalsh(gram)

    return Sample(fit, (data.normal(128, 12), data.normal(128)), {"n": 8}, (P("n"), P("n")))


def spectral_poisson() -> Sample:
    def solve(source: Any) -> Any:
        k = 2 * jnp.pi * jnp.fft.fftfreq(source.shape[-1])
        k2 = (k[:, None] ** 2 + k**2).at[0, 0].set(1.0)
        spectrum = (-jnp.fft.fft2(source) / k2).at[:, 0, 0].set(0)
        return jnp.fft.ifft2(spectrum).real

    return Sample(solve, (Data(12).normal(4, 16, 16),), {"b": 4, "x": 2}, (P("b", "x"),))


def ranking_metrics() -> Sample:
    data = Data(13)

    def metrics(scores: Any, labels: Any) -> Any:
        ranked = labels[jnp.argsort(-scores)]
        precision = jnp.cumsum(ranked) / jnp.arange(1, len(ranked) + 1)
        predicted = (scores > 0).astype(jnp.int32)
        return {
            "average_precision": jnp.sum(precision * ranked) / ranked.sum(),
            "confusion": jnp.zeros((2, 2), jnp.int32).at[labels, predicted].add(1),
            "median": jnp.median(scores),
            "top": lax.top_k(scores, 5)[1],
        }

    return Sample(metrics, (data.normal(128), data.ints(2, 128)), {"d": 8}, (P("d"), P("d")))


def k_means() -> Sample:
    data = Data(14)

    def fit(points: Any, centres: Any) -> Any:
        def update(_: Any, centres: Any) -> Any:
            nearest = jnp.sum((points[:, None] - centres) ** 2, -1).argmin(1)
            counts = jnp.bincount(nearest, length=len(centres))[:, None]
            return jax.ops.segment_sum(points, nearest, len(centres)) / jnp.maximum(counts, 1)

        return lax.fori_loop(0, 5, update, centres)

    points = data.normal(128, 4)
    return Sample(fit, (points, points[:6]), make_mesh(x=4, y=2), (P(("x", "y")), P()))


def advantage_estimation() -> Sample:
    data = Data(15)

    def advantages(rewards: Any, values: Any, done: Any) -> Any:
        def combine(later: Any, now: Any) -> Any:
            return later[0] * now[0], now[1] + now[0] * later[1]

        discount = 0.99 * ~done
        delta = rewards + discount * values[1:] - values[:-1]
        _, gae = lax.associative_scan(combine, (0.95 * discount, delta), reverse=True)
        return (gae - gae.mean()) / (gae.std() + 1e-8), gae + values[:-1]

    args = (data.normal(12, 16), data.normal(13, 16), data.ints(8, 12, 16) == 0)
    return Sample(advantages, args, {"env": 8}, (P(None, "env"),) * 3)


def explicit_muon_update() -> Sample:
    data, mesh = Data(16), make_mesh(AxisType.Explicit, fsdp=8)
    whole = NamedSharding(mesh, P())

    def update(w: Any, momentum: Any, grad: Any) -> Any:
        momentum = 0.95 * momentum + grad
        x = momentum / jnp.sqrt(jnp.sum(momentum**2))
        for _ in range(5):  # Newton-Schulz orthogonalisation
            gram = jnp.einsum("ij,ik->jk", x, x, out_sharding=whole)
            x = 3.4445 * x + x @ (-4.775 * gram + 2.0315 * gram @ gram)
        return w - 0.02 * x, momentum

    return Sample(update, put(tuple(data.weight(3, 64, 16)), mesh, P("fsdp")), mesh)
