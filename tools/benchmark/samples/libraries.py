"""Models written with Flax NNX and Equinox."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tools.benchmark.samples.common import Data, make_mesh, put
from tools.benchmark.samples.sample import Sample


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(16, 32, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(32, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(32, 4, rngs=rngs)

    def __call__(self, x: Any) -> Any:
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def nnx_training() -> Sample:
    data, mesh = Data(50), make_mesh(data=8)
    model = Classifier(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param)
    nnx.update((model, optimizer), put(nnx.state((model, optimizer)), mesh, P()))

    @nnx.jit
    def step(model: Any, optimizer: Any, x: Any, labels: Any) -> Any:
        def loss_fn(model: Any) -> Any:
            return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

        loss, grads = nnx.value_and_grad(loss_fn)(model)
        optimizer.update(model, grads)
        return loss

    batch = put((data.normal(32, 16), data.ints(4, 32)), mesh, P("data"))
    return Sample(step, (model, optimizer, *batch), mesh)


def nnx_attention_metrics() -> Sample:
    data, mesh = Data(51), make_mesh(data=2, model=4)
    model = nnx.MultiHeadAttention(4, 16, decode=False, dtype=jnp.bfloat16, rngs=nnx.Rngs(1))
    nnx.update(model, put(nnx.state(model), mesh, P()))
    for layer in (model.query, model.key, model.value):
        layer.kernel.set_value(put(layer.kernel[...], mesh, P(None, "model")))
    model.out.kernel.set_value(put(model.out.kernel[...], mesh, P("model")))

    @nnx.jit
    def evaluate(model: Any, metrics: Any, x: Any) -> Any:
        y = model(x, mask=nnx.make_causal_mask(x[..., 0]))
        metrics.update(loss=jnp.mean((y[:, :-1] - x[:, 1:]) ** 2))
        return y

    metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))
    return Sample(evaluate, (model, metrics, put(data.normal(4, 8, 16), mesh, P("data"))), mesh)


def equinox_training() -> Sample:
    data, mesh, tx = Data(52), make_mesh(batch=8), optax.adam(1e-2)
    replicated = NamedSharding(mesh, P())
    model = eqx.nn.MLP(8, 2, 32, 2, activation=jax.nn.tanh, key=jax.random.key(2))
    state = tx.init(eqx.filter(model, eqx.is_inexact_array))

    @eqx.filter_jit
    def step(model: Any, state: Any, x: Any, y: Any) -> Any:
        def loss_fn(model: Any) -> Any:
            return optax.huber_loss(jax.vmap(model)(x), y).mean()

        grad_fn: Any = eqx.filter_value_and_grad(loss_fn)
        loss, grads = grad_fn(model)
        updates, state = tx.update(grads, state)
        return eqx.filter_shard(eqx.apply_updates(model, updates), replicated), state, loss

    batch = put((data.normal(32, 8), data.normal(32, 2)), mesh, P("batch"))
    return Sample(step, (*eqx.filter_shard((model, state), replicated), *batch), mesh)


def equinox_gru_ensemble() -> Sample:
    mesh = make_mesh(member=4, data=2)
    keys = jax.random.split(jax.random.key(3), 4)
    members = [eqx.nn.GRUCell(6, 12, key=key) for key in keys]
    cells = jax.tree.map(lambda *leaves: np.stack(leaves), *members)

    @eqx.filter_jit
    def predict(cells: Any, sequences: Any, *, spread: bool) -> Any:
        def encode(cell: Any, xs: Any) -> Any:
            return lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(cell.hidden_size), xs)[0]

        states = eqx.filter_vmap(lambda cell: jax.vmap(partial(encode, cell))(sequences))(cells)
        return (states.mean(0), states.std(0)) if spread else states.mean(0)

    cells = eqx.filter_shard(cells, NamedSharding(mesh, P("member")))
    sequences = put(Data(53).normal(8, 10, 6), mesh, P("data"))
    return Sample(predict, (cells, sequences), mesh, kwargs={"spread": True})
