"""A Flax MLP and its Optax train step."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxcomm.models.problem import (
    ADAM_B1,
    ADAM_B2,
    ADAM_EPSILON,
    LEARNING_RATE,
    MOMENTUM,
    Problem,
    Tree,
    layer_name,
)


class MLP(nn.Module):
    problem: Problem

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        problem = self.problem
        # Exact data fits TF32, so "high" lets it exercise a GPU's tensor cores.
        precision = "high" if problem.exact else "highest"
        for layer in range(problem.layers):
            name = layer_name(layer)
            x = nn.Dense(problem.width, dtype=problem.dtype, precision=precision, name=name)(x)
            if layer < problem.layers - 1:
                x = jax.nn.relu(x) if problem.exact else jnp.tanh(x)
        return x


def _loss(params: Tree, problem: Problem, x: jax.Array, y: jax.Array) -> jax.Array:
    residual = jnp.asarray(MLP(problem).apply({"params": params}, x)).astype(jnp.float32) - y
    return jnp.sum(residual * residual) * problem.loss_scale


def _updated(problem: Problem, params: Tree, moments: Tree, grads: Tree) -> Tree:
    if problem.optimizer == "adam":
        optimizer = optax.adam(LEARNING_RATE, ADAM_B1, ADAM_B2, ADAM_EPSILON)
    else:
        optimizer = optax.sgd(LEARNING_RATE, MOMENTUM)
    state = optax.tree_utils.tree_set(optimizer.init(params), **moments)
    updates, state = optimizer.update(grads, state)
    return {
        "updates": updates,
        "params": optax.apply_updates(params, updates),
        "moments": {name: optax.tree_utils.tree_get(state, name) for name in moments},
    }


def train_step(
    problem: Problem,
    params: Tree,
    moments: Tree,
    x: jax.Array,
    y: jax.Array,
    sum_over: str | None = None,
) -> Tree:
    """Runs one step over all micro-batches. Under shard_map, `sum_over` names the batch axis."""

    def accumulate(total: Tree, batch: tuple[jax.Array, jax.Array]) -> tuple[Tree, None]:
        loss, grads = jax.value_and_grad(_loss)(params, problem, *batch)
        return jax.tree.map(jax.lax.add, total, {"grads": grads, "loss": loss}), None

    zero = {"grads": jax.tree.map(jnp.zeros_like, params), "loss": jnp.float32(0)}
    total, _ = jax.lax.scan(accumulate, zero, (x, y))
    if sum_over:
        total = jax.lax.psum(total, sum_over)
    return {**total, **_updated(problem, params, moments, total["grads"])}
