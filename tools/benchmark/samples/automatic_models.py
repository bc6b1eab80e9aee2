"""Neural networks that the compiler partitions."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tools.benchmark.samples.common import Data, make_mesh, mlp, mse, put, rms_norm
from tools.benchmark.samples.sample import Sample


def adamw_classifier() -> Sample:
    data = Data(1)
    params = data.mlp(16, 32, 10)
    schedule = optax.cosine_decay_schedule(1e-2, 100)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))

    def step(params: Any, state: Any, batch: Any) -> Any:
        def loss_fn(p: Any) -> Any:
            logits = mlp(p, batch["image"])
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
            return loss.mean(), jnp.mean(logits.argmax(-1) == batch["label"])

        (loss, accuracy), grads = jax.value_and_grad(loss_fn, has_aux=True)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, {"loss": loss, "accuracy": accuracy}

    batch = {"image": data.normal(32, 16), "label": data.ints(10, 32)}
    return Sample(step, (params, tx.init(params), batch), {"data": 8}, (P(), P(), P("data")))


def scanned_decoder_bf16() -> Sample:
    data, mesh = Data(2), make_mesh(fsdp=4, tensor=2)
    layers = {"wi": data.weight(3, 32, 64), "wo": data.weight(3, 64, 32)}
    params = {"embed": data.weight(64, 32), "layers": layers}
    layer_specs = {"wi": P(None, "fsdp", "tensor"), "wo": P(None, "tensor", "fsdp")}
    activations = NamedSharding(mesh, P("fsdp", None, "tensor"))

    @jax.checkpoint
    def block(x: Any, w: Any) -> Any:
        x = x + jax.nn.silu(rms_norm(x) @ w["wi"]) @ w["wo"]
        return lax.with_sharding_constraint(x, activations), None

    def loss_fn(params: Any, tokens: Any) -> Any:
        p = jax.tree.map(lambda w: w.astype(jnp.bfloat16), params)
        x, _ = lax.scan(block, p["embed"][tokens[:, :-1]], p["layers"])
        logits = (rms_norm(x) @ p["embed"].T).astype(jnp.float32)
        loss = optax.softmax_cross_entropy(logits, jax.nn.one_hot(tokens[:, 1:], 64))
        return jnp.mean(loss + 1e-4 * jax.nn.logsumexp(logits, -1) ** 2)

    specs = ({"embed": P("tensor", "fsdp"), "layers": layer_specs}, P("fsdp"))
    return Sample(jax.value_and_grad(loss_fn), (params, data.ints(64, 8, 9)), mesh, specs)


def conv_net() -> Sample:
    data = Data(3)
    params = {"conv": 0.3 * data.weight(3, 3, 3, 8), "head": data.weight(8, 10)}
    tx = optax.sgd(0.1, momentum=0.9, nesterov=True)

    def loss_fn(p: Any, images: Any, labels: Any) -> Any:
        x = images.astype(jnp.float32) / 127.5 - 1
        layout = ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, p["conv"], (1, 1), "SAME", dimension_numbers=layout)
        x = jax.nn.relu(jax.nn.standardize(x, axis=(0, 1, 2)))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        targets = optax.smooth_labels(jax.nn.one_hot(labels, 10), 0.1)
        return optax.softmax_cross_entropy(x.mean((1, 2)) @ p["head"], targets).mean()

    def step(params: Any, state: Any, images: Any, labels: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_fn)(params, images, labels)
        updates, state = tx.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    args = (params, tx.init(params), data.ints(256, 16, 8, 8, 3).astype("uint8"), data.ints(10, 16))
    return Sample(step, args, {"batch": 8}, (P(), P(), P("batch"), P("batch")))


def lstm() -> Sample:
    data = Data(4)

    def loss_fn(w: Any, xs: Any, mask: Any) -> Any:
        def cell(carry: Any, x: Any) -> Any:
            h, c = carry
            i, f, g, o = jnp.split(jnp.concatenate([x, h], -1) @ w, 4, -1)
            c = jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        _, hs = lax.scan(cell, (jnp.zeros_like(xs[0]),) * 2, xs)
        return jnp.mean(jnp.sum((hs[:-1] - xs[1:]) ** 2, -1), where=mask.T[1:])

    args = (data.weight(16, 32), data.normal(10, 16, 8), data.padding_mask(16, 10))
    specs = (P(None, "model"), P(None, "data"), P("data"))
    return Sample(jax.value_and_grad(loss_fn), args, {"data": 4, "model": 2}, specs)


def diffusion_step() -> Sample:
    data, mesh = Data(5), make_mesh(data=8)
    alpha_bar = np.cumprod(1 - np.linspace(1e-4, 0.05, 100, dtype=np.float32))

    @jax.jit
    def step(params: Any, ema: Any, x: Any, key: Any) -> Any:
        key, time_key, noise_key = jax.random.split(key, 3)
        t = jax.random.randint(time_key, (len(x), 1), 0, 100)
        noise, a = jax.random.normal(noise_key, x.shape), jnp.asarray(alpha_bar)[t]
        angles = t * jnp.exp(-jnp.arange(4.0))
        inputs = jnp.hstack([jnp.sqrt(a) * x + jnp.sqrt(1 - a) * noise, jnp.sin(angles)])
        loss, grads = jax.value_and_grad(mse)(params, inputs, noise)
        params = jax.tree.map(lambda p, g: p - 0.05 * g, params, grads)
        return params, optax.incremental_update(params, ema, 0.01), loss, key

    params, ema = put([data.mlp(12, 32, 8), data.mlp(12, 32, 8)], mesh, P())
    x = put(data.normal(32, 8), mesh, P("data"))
    return Sample(step, (params, ema, x, jax.random.key(0)), mesh)


def kv_cache_decoding() -> Sample:
    data = Data(6)
    params = {
        "embed": data.normal(32, 16),
        "qkv": data.weight(3, 4, 16, 4),
        "out": data.weight(4, 4, 32),
    }

    def generate(p: Any, first: Any, key: Any, temperature: float = 1.0) -> Any:
        def decode(carry: Any, t: Any) -> Any:
            token, ks, vs = carry
            q, k, v = jnp.einsum("bd,chdk->cbhk", p["embed"][token], p["qkv"])
            ks = lax.dynamic_update_slice_in_dim(ks, k[:, None], t, 1)
            vs = vs.at[:, t].set(v)
            scores = jnp.where(jnp.arange(6) <= t, jnp.einsum("bhk,bthk->bht", q, ks) / 2, -1e9)
            logits = jnp.einsum("bht,bthk,hkv->bv", jax.nn.softmax(scores), vs, p["out"])
            token = jax.random.categorical(jax.random.fold_in(key, t), logits / temperature)
            return (token, ks, vs), token

        cache = jnp.zeros((len(first), 6, 4, 4))
        (_, ks, vs), tokens = lax.scan(decode, (first, cache, cache), jnp.arange(6))
        return tokens.T, ks, vs

    specs = ({"embed": P(), "qkv": P(None, "model"), "out": P("model")}, P("data"), P())
    args = (params, data.ints(32, 8), jax.random.PRNGKey(1))
    return Sample(partial(generate, temperature=0.7), args, {"data": 2, "model": 4}, specs)


def int8_inference() -> Sample:
    data = Data(7)

    def dense(x: Any, w: Any, w_scale: Any) -> Any:
        scale = jnp.abs(x).max(-1, keepdims=True) / 127
        out = lax.dot(jnp.round(x / scale).astype(jnp.int8), w, preferred_element_type=jnp.int32)
        return (out * scale * w_scale).astype(jnp.bfloat16)

    w = (data.ints(255, 64, 32) - 127).astype(np.int8)
    args = (data.normal(16, 64), w, 0.01 * np.abs(data.normal(32)))
    return Sample(dense, args, {"x": 2, "y": 4}, (P("x", "y"), P("y"), P()))


def explicit_swiglu() -> Sample:
    data, mesh = Data(8), make_mesh(AxisType.Explicit, data=2, model=4)
    rows = NamedSharding(mesh, P("data"))

    def loss_fn(weights: Any, x: Any) -> Any:
        gate, up, down = weights
        y = jnp.einsum("bf,fd->bd", jax.nn.silu(x @ gate) * (x @ up), down, out_sharding=rows)
        return jnp.mean((y - x) ** 2)

    gate, up = put([data.weight(16, 32), data.weight(16, 32)], mesh, P(None, "model"))
    down, x = put(data.weight(32, 16), mesh, P("model")), put(data.normal(8, 16), mesh, P("data"))
    return Sample(jax.value_and_grad(loss_fn), ((gate, up, down), x), mesh)


def explicit_contrastive_loss() -> Sample:
    data, mesh = Data(9), make_mesh(AxisType.Explicit, data=8)

    def loss_fn(images: Any, texts: Any, *, temperature: float) -> Any:
        images, texts = (z / jnp.linalg.norm(z, axis=1, keepdims=True) for z in (images, texts))
        logits = images @ jax.sharding.reshard(texts, NamedSharding(mesh, P())).T / temperature
        matched = jnp.sum(images * texts, -1).mean() / temperature
        return sum(jax.nn.logsumexp(logits, axis).mean() for axis in (0, 1)) / 2 - matched

    args = put((data.normal(32, 16), data.normal(32, 16)), mesh, P("data"))
    return Sample(loss_fn, args, mesh, kwargs={"temperature": 0.1})
