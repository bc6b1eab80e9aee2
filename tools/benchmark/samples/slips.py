"""One transformer train step under shard_map, and the slips people make in it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

from tools.benchmark.samples.common import Data, make_mesh, rms_norm
from tools.benchmark.samples.sample import Sample

SLIPS = (
    "gradients_not_reduced",
    "gradients_averaged_twice",
    "mean_of_shard_means",
    "loss_not_reduced",
    "mlp_output_not_summed",
    "bias_before_sum",
    "backward_sum_missing",
    "embedding_offset_missing",
    "softmax_over_local_vocabulary",
    "same_dropout_on_data_shards",
    "different_dropout_on_model_shards",
    "clip_by_local_norm",
)
BATCH, LENGTH, VOCAB, WIDTH, HEADS, HIDDEN = 8, 8, 32, 16, 4, 32
KEEP, MAX_NORM = 0.9, 1.0
SPECS = {
    "embed": P("model"),
    "qkv": P(None, "model"),
    "out": P("model"),
    "up": P(None, "model"),
    "down": P("model"),
    "bias": P(),
    "gains": P(),
    "head": P(None, "model"),
}


# Megatron's pair: one sums on the way back, the other on the way forward.
@jax.custom_vjp
def copy_to_model(x: Any) -> Any:
    return x


@jax.custom_vjp
def sum_over_model(x: Any) -> Any:
    return lax.psum(x, "model")


copy_to_model.defvjp(lambda x: (x, None), lambda _, g: (lax.psum(g, "model"),))
sum_over_model.defvjp(lambda x: (lax.psum(x, "model"), None), lambda _, g: (g,))


def embed(table: Any, tokens: Any, slip: str | None) -> Any:
    if slip != "embedding_offset_missing":
        tokens = tokens - lax.axis_index("model") * len(table)
    mine = (tokens >= 0) & (tokens < len(table))
    return sum_over_model(table[jnp.where(mine, tokens, 0)] * mine[..., None])


def attention(p: Any, x: Any) -> Any:
    q, k, v = jnp.einsum("btd,chdk->cbthk", copy_to_model(x), p["qkv"])
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    return sum_over_model(jnp.einsum("bthk,hkd->btd", mixed, p["out"]))


def feed_forward(p: Any, x: Any, slip: str | None) -> Any:
    if slip != "backward_sum_missing":
        x = copy_to_model(x)
    y = jax.nn.gelu(x @ p["up"]) @ p["down"]
    if slip == "mlp_output_not_summed":
        return y + p["bias"]
    if slip == "bias_before_sum":
        return sum_over_model(y + p["bias"])
    return sum_over_model(y) + p["bias"]


def dropout(x: Any, key: Any, slip: str | None) -> Any:
    if slip != "same_dropout_on_data_shards":
        key = jax.random.fold_in(key, lax.axis_index("data"))
    if slip == "different_dropout_on_model_shards":
        key = jax.random.fold_in(key, lax.axis_index("model"))
    return jnp.where(jax.random.bernoulli(key, KEEP, x.shape), x / KEEP, 0)


def cross_entropy(logits: Any, targets: Any, slip: str | None) -> Any:
    size = logits.shape[-1]
    logits -= lax.pmax(lax.stop_gradient(logits).max(-1, keepdims=True), "model")
    total = jnp.exp(logits).sum(-1)
    if slip != "softmax_over_local_vocabulary":
        total = sum_over_model(total)
    hot = jax.nn.one_hot(targets - lax.axis_index("model") * size, size)
    return jnp.log(total) - sum_over_model((logits * hot).sum(-1))


def loss_share(p: Any, batch: Any, key: Any, slip: str | None) -> Any:
    """This data shard's part of the mean loss over all real tokens."""
    x = embed(p["embed"], batch["inputs"], slip)
    x += attention(p, rms_norm(x) * p["gains"][0])
    x += dropout(feed_forward(p, rms_norm(x) * p["gains"][1], slip), key, slip)
    logits = copy_to_model(rms_norm(x) * p["gains"][2]) @ p["head"]
    total = jnp.sum(cross_entropy(logits, batch["targets"], slip) * batch["mask"])
    if slip == "mean_of_shard_means":
        return total / batch["mask"].sum() / lax.axis_size("data")
    return total / lax.psum(batch["mask"].sum(), "data")


def clip(grads: Any, slip: str | None) -> Any:
    split = sum(jnp.sum(g**2) for name, g in grads.items() if "model" in SPECS[name])
    whole = sum(jnp.sum(g**2) for name, g in grads.items() if "model" not in SPECS[name])
    if slip != "clip_by_local_norm":
        split = lax.psum(split, "model")
    scale = jnp.minimum(1.0, MAX_NORM / jnp.sqrt(split + whole))
    return jax.tree.map(lambda g: g * scale, grads)


def transformer_step(slip: str | None) -> Sample:
    """The step with one of SLIPS planted in it, or the correct step for None."""
    if slip is not None and slip not in SLIPS:
        raise ValueError(f"unknown slip: {slip}")
    data, mesh, tx = Data(60), make_mesh(data=4, model=2), optax.adamw(1e-2)
    params = {
        "embed": data.normal(VOCAB, WIDTH),
        "qkv": data.weight(3, HEADS, WIDTH, WIDTH // HEADS),
        "out": data.weight(WIDTH, WIDTH).reshape(HEADS, -1, WIDTH),
        "up": data.weight(WIDTH, HIDDEN),
        "down": data.weight(HIDDEN, WIDTH),
        "bias": 0.1 * data.normal(WIDTH),
        "gains": np.ones((3, WIDTH), np.float32),
        "head": data.weight(WIDTH, VOCAB),
    }
    state = tx.init(params)
    tokens, mask = data.ints(VOCAB, BATCH, LENGTH + 1), data.padding_mask(BATCH, LENGTH)
    batch = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "mask": mask}

    def step(params: Any, state: Any, batch: Any, key: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_share)(params, batch, key, slip)
        if slip == "gradients_averaged_twice":
            grads = lax.pmean(grads, "data")
        elif slip != "gradients_not_reduced":
            grads = lax.psum(grads, "data")
        if slip != "loss_not_reduced":
            loss = lax.psum(loss, "data")
        updates, state = tx.update(clip(grads, slip), state, params)
        return optax.apply_updates(params, updates), state, loss

    state_specs = optax.tree_map_params(
        tx, lambda _, spec: spec, state, SPECS, transform_non_params=lambda _: P()
    )
    ins, outs = (SPECS, state_specs, P("data"), P()), (SPECS, state_specs, P())
    fn = jax.shard_map(step, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False)
    return Sample(fn, (params, state, batch, jax.random.key(0)), mesh, ins)
