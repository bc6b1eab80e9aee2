"""Ways to split a model or a domain by hand, with shard_map."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from tools.benchmark.samples.common import Data, make_mesh, rms_norm
from tools.benchmark.samples.sample import Sample


def ring(n: int) -> list[tuple[int, int]]:
    return [(i, (i + 1) % n) for i in range(n)]


def tensor_parallel_mlp_bf16() -> Sample:
    data, mesh = Data(30), make_mesh(data=2, model=4)
    specs = (P("data", "model"), P(None, "model"), P("model"), P())

    # Activations stay split along the sequence between blocks.
    @partial(jax.shard_map, mesh=mesh, in_specs=specs, out_specs=specs[0])
    def block(x: Any, up: Any, down: Any, bias: Any) -> Any:
        h = jax.nn.gelu(lax.all_gather(rms_norm(x), "model", axis=1, tiled=True) @ up)
        return x + lax.psum_scatter(h @ down, "model", scatter_dimension=1, tiled=True) + bias

    args = (data.normal(4, 8, 16), data.weight(16, 64), data.weight(64, 16), data.normal(16))
    return Sample(block, tuple(a.astype(jnp.bfloat16) for a in args), mesh, specs)


def ring_attention() -> Sample:
    mesh = make_mesh(seq=8)

    def attend(q: Any, k: Any, v: Any) -> Any:
        n, me, length = lax.psum(1, "seq"), lax.axis_index("seq"), len(q)
        offsets = jnp.arange(length)

        def body(i: Any, carry: Any) -> Any:
            out, top, total, k, v = carry
            visible = (me * length + offsets)[:, None] >= (me - i) % n * length + offsets
            scores = jnp.where(visible, q @ k.T * q.shape[-1] ** -0.5, -1e30)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            p, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            total = total * decay + p.sum(-1, keepdims=True)
            return out * decay + p @ v, new_top, total, *lax.ppermute((k, v), "seq", ring(n))

        start = (jnp.zeros_like(q), jnp.full((length, 1), -jnp.inf), jnp.zeros((length, 1)), k, v)
        out, _, total, _, _ = lax.fori_loop(0, n, body, start)
        return out / total

    fn = jax.shard_map(attend, mesh=mesh, in_specs=P("seq"), out_specs=P("seq"), check_vma=False)
    return Sample(fn, tuple(Data(31).normal(3, 32, 8)), mesh)


def ulysses_attention() -> Sample:
    mesh, spec = make_mesh(data=2, seq=4), P("data", "seq")

    @partial(jax.shard_map, mesh=mesh, in_specs=spec, out_specs=spec)
    def attend(q: Any, k: Any, v: Any) -> Any:
        q, k, v = (lax.all_to_all(a, "seq", 2, 1, tiled=True) for a in (q, k, v))
        out = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        return lax.all_to_all(out, "seq", 1, 2, tiled=True)

    return Sample(attend, tuple(Data(32).normal(3, 2, 16, 8, 4)), mesh)


def pipeline() -> Sample:
    data, mesh = Data(33), make_mesh(stage=4, data=2)
    stages, rows = mesh.shape["stage"], P(None, "data")

    @partial(jax.shard_map, mesh=mesh, in_specs=(P("stage"), rows), out_specs=rows)
    def forward(layers: Any, microbatches: Any) -> Any:
        stage, x, outputs = lax.axis_index("stage"), jnp.zeros_like(microbatches[0]), []
        for tick in range(len(microbatches) + stages - 1):
            if tick < len(microbatches):
                x = jnp.where(stage == 0, microbatches[tick], x)
            for w in layers:
                x = jnp.tanh(x @ w)
            outputs.append(x)
            x = lax.ppermute(x, "stage", ring(stages))
        done = jnp.stack(outputs[stages - 1 :])
        return lax.psum(jnp.where(stage == stages - 1, done, 0), "stage")

    fn = jax.value_and_grad(lambda layers, x: jnp.mean((forward(layers, x) - x) ** 2))
    return Sample(fn, (data.weight(8, 8, 8), data.normal(3, 4, 8)), mesh)


def expert_parallel() -> Sample:
    data, mesh = Data(34), make_mesh(expert=8)
    split = P("expert")

    # Every expert has room for every token, so none is dropped.
    @partial(jax.shard_map, mesh=mesh, in_specs=(split, P(), split), out_specs=split)
    def layer(x: Any, router: Any, experts: Any) -> Any:
        gates, chosen = lax.top_k(jax.nn.softmax(x @ router), 2)
        routes = jax.nn.one_hot(chosen, router.shape[1])
        inbox = lax.all_to_all(jnp.einsum("tke,td->etd", routes, x), "expert", 0, 1, tiled=True)
        back = lax.all_to_all(jax.nn.relu(inbox @ experts), "expert", 1, 0, tiled=True)
        return jnp.einsum("tk,tke,etd->td", gates, routes, back)

    return Sample(layer, (data.normal(32, 8), data.weight(8, 16), data.weight(16, 8, 8)), mesh)


def vocabulary_parallel_loss() -> Sample:
    data, mesh = Data(35), make_mesh(data=2, vocab=4)

    @partial(jax.shard_map, mesh=mesh, in_specs=(P("vocab"), P("data"), P("data")), out_specs=P())
    def loss_fn(table: Any, x: Any, labels: Any) -> Any:
        logits = x @ table.T
        logits -= lax.pmax(lax.stop_gradient(logits).max(-1, keepdims=True), "vocab")
        targets = jax.nn.one_hot(labels - lax.axis_index("vocab") * len(table), len(table))
        picked, total = lax.psum(((logits * targets).sum(-1), jnp.exp(logits).sum(-1)), "vocab")
        return lax.pmean(jnp.mean(jnp.log(total) - picked), "data")

    args = (data.weight(64, 16), data.normal(16, 16), data.ints(64, 16))
    return Sample(jax.value_and_grad(loss_fn, (0, 1)), args, mesh)


def collective_matmul() -> Sample:
    data, mesh = Data(36), make_mesh(i=8)

    @partial(jax.shard_map, mesh=mesh, in_specs=P(None, "i"), out_specs=P(None, "i"))
    def matmul(x: Any, w: Any) -> Any:
        n, me, width = lax.axis_size("i"), lax.axis_index("i"), x.shape[1]
        out = jnp.zeros((len(x), w.shape[1]))
        for hop in range(n):
            rows = lax.dynamic_slice_in_dim(w, (me - hop) % n * width, width)
            out += jnp.dot(x, rows, preferred_element_type=jnp.float32)
            x = lax.ppermute(x, "i", ring(n))
        return out.astype(x.dtype)

    args = (data.normal(8, 64, dtype=jnp.bfloat16), data.weight(64, 32, dtype=jnp.bfloat16))
    return Sample(matmul, args, mesh)


def halo_exchange() -> Sample:
    mesh = make_mesh(x=8)

    def diffuse(u: Any, _: Any) -> Any:
        n = lax.axis_size("x")
        # The end shards receive zeros, which is the boundary condition.
        above = lax.ppermute(u[-1:], "x", [(i, i + 1) for i in range(n - 1)])
        below = lax.ppermute(u[:1], "x", [(i + 1, i) for i in range(n - 1)])
        p = jnp.pad(jnp.concatenate([above, u, below]), ((0, 0), (1, 1)))
        return u + 0.2 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u), None

    @partial(jax.shard_map, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    def heat(u: Any) -> Any:
        return lax.scan(diffuse, u, length=10)[0]

    return Sample(heat, (Data(37).normal(32, 16),), mesh)


def nearest_neighbours() -> Sample:
    data, mesh = Data(38), make_mesh(db=8)

    def search(queries: Any, keys: Any) -> Any:
        scores, ids = lax.top_k(queries @ keys.T, 4)
        ids += lax.axis_index("db") * len(keys)
        scores, ids = lax.all_gather((scores, ids), "db", axis=1, tiled=True)
        scores, best = lax.top_k(scores, 4)
        return scores, jnp.take_along_axis(ids, best, 1)

    fn = jax.shard_map(search, mesh=mesh, in_specs=(P(), P("db")), out_specs=P(), check_vma=False)
    return Sample(fn, (data.normal(6, 16), data.normal(128, 16)), mesh)


def page_rank() -> Sample:
    mesh = make_mesh(nodes=8)

    @partial(jax.shard_map, mesh=mesh, in_specs=P("nodes"), out_specs=P("nodes"), check_vma=False)
    def solve(links: Any) -> Any:
        count = len(links) * jax.device_count()
        moves = links / lax.psum(links.sum(0), "nodes")

        def body(state: Any) -> Any:
            rank = 0.15 / count + 0.85 * moves @ lax.all_gather(state[0], "nodes", tiled=True)
            return rank, lax.psum(jnp.abs(rank - state[0]).sum(), "nodes")

        start = (jnp.full(len(links), 1 / count), jnp.inf)
        return lax.while_loop(lambda state: state[1] > 1e-5, body, start)[0]

    return Sample(solve, (Data(39).ints(2, 64, 64),), mesh)
