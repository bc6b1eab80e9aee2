"""Ways to split a batch and its gradients by hand, with shard_map."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from tools.benchmark.samples.common import Data, make_mesh, mse
from tools.benchmark.samples.sample import Sample

NUM_DEVICES = 8


def regression(seed: int) -> Any:
    data = Data(seed)
    return data.mlp(16, 32, 8), data.normal(32, 16), data.normal(32, 8)


def data_parallel() -> Sample:
    mesh, tx = make_mesh(data=8), optax.adam(1e-2)
    params, x, y = regression(20)

    def step(params: Any, state: Any, x: Any, y: Any) -> Any:
        loss, grads = lax.pmean(jax.value_and_grad(mse)(params, x, y), "data")
        updates, state = tx.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    specs = (P(), P(), P("data"), P("data"))
    fn = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False)
    return Sample(fn, (params, tx.init(params), x, y), mesh)


def fsdp() -> Sample:
    mesh = make_mesh(fsdp=8)

    @partial(jax.shard_map, mesh=mesh, in_specs=P("fsdp"), out_specs=P())
    def loss_fn(shards: Any, x: Any, y: Any) -> Any:
        params = jax.tree.map(lambda w: lax.all_gather(w, "fsdp", tiled=True), shards)
        return lax.pmean(mse(params, x, y), "fsdp")

    return Sample(jax.value_and_grad(loss_fn), regression(21), mesh, (P("fsdp"),) * 3)


def zero_with_clipping() -> Sample:
    mesh = make_mesh(dp=NUM_DEVICES)
    params, x, y = regression(22)

    def step(params: Any, momentum: Any, x: Any, y: Any) -> Any:
        grads = jax.grad(mse)(params, x, y)
        grads = jax.tree.map(lambda g: lax.psum_scatter(g, "dp", tiled=True) / NUM_DEVICES, grads)
        norm = jnp.sqrt(lax.psum(sum(jnp.sum(g**2) for g in jax.tree.leaves(grads)), "dp"))
        scale = jnp.minimum(1.0, 0.25 / norm)
        momentum = jax.tree.map(lambda m, g: 0.9 * m + scale * g, momentum, grads)
        updates = jax.tree.map(lambda m: -0.1 * lax.all_gather(m, "dp", tiled=True), momentum)
        return optax.apply_updates(params, updates), momentum, norm

    ins, outs = (P(), P("dp"), P("dp"), P("dp")), (P(), P("dp"), P())
    fn = jax.shard_map(step, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False)
    return Sample(fn, (params, jax.tree.map(np.zeros_like, params), x, y), mesh)


def gradient_accumulation() -> Sample:
    mesh, microbatches = make_mesh(replica=2, data=4), 2
    axes = ("replica", "data")

    def gradients(params: Any, *batch: Any) -> Any:
        def accumulate(total: Any, micro: Any) -> Any:
            return jax.tree.map(jnp.add, total, jax.grad(mse)(params, *micro)), None

        micro = [a.reshape(microbatches, -1, a.shape[-1]) for a in batch]
        total, _ = lax.scan(accumulate, jax.tree.map(jnp.zeros_like, params), micro)
        count = microbatches * lax.psum(1, axes)
        return jax.tree.map(lambda g: lax.psum(g, axes) / count, total)

    specs = (P(), P(axes), P(axes))
    fn = jax.shard_map(gradients, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False)
    return Sample(fn, regression(23), mesh)


def dropout_per_shard() -> Sample:
    mesh, rows = make_mesh(data=8), P("data")

    @partial(jax.shard_map, mesh=mesh, in_specs=(P(), rows, rows, P()), out_specs=P())
    def loss_and_grads(params: Any, x: Any, y: Any, key: Any) -> Any:
        keep = jax.random.bernoulli(jax.random.fold_in(key, lax.axis_index("data")), 0.8, x.shape)
        x = jnp.where(keep, x / 0.8, 0)
        return jax.value_and_grad(lambda p: lax.pmean(mse(p, x, y), "data"))(params)

    return Sample(loss_and_grads, (*regression(24), jax.random.key(3)), mesh)


def synchronised_batch_norm() -> Sample:
    data, mesh = Data(25), make_mesh(batch=8)

    @partial(jax.shard_map, mesh=mesh, in_specs=(P("batch"), P()), out_specs=(P("batch"), P()))
    def normalise(x: Any, running: Any) -> Any:
        mean, square = lax.pmean(jnp.stack([x.mean((0, 1, 2)), (x**2).mean((0, 1, 2))]), "batch")
        var = square - mean**2
        n = x.size // x.shape[-1] * mesh.shape["batch"]
        running = 0.9 * running + 0.1 * jnp.stack([mean, var * n / (n - 1)])
        return (x - mean) * lax.rsqrt(var + 1e-5), running

    return Sample(normalise, (1 + data.normal(16, 4, 4, 6), np.ones((2, 6), np.float32)), mesh)


def padded_evaluation() -> Sample:
    data, mesh = Data(26), Mesh(np.array(jax.devices()[:8]), ("data",))

    @partial(jax.shard_map, mesh=mesh, in_specs=P("data"), out_specs=P())
    def evaluate(logits: Any, labels: Any, mask: Any) -> Any:
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels) * mask
        hits = (logits.argmax(-1) == labels) & mask
        total, correct, tokens = lax.psum((loss.sum(), hits.sum(), mask.sum()), "data")
        worst = lax.pmax(loss.max(), "data")
        return {"perplexity": jnp.exp(total / tokens), "correct": correct, "worst": worst}

    args = (data.normal(16, 12, 10), data.ints(10, 16, 12), data.padding_mask(16, 12))
    return Sample(evaluate, args, mesh)
