"""A Flax MLP and its Optax train step, whole or cut into pipeline stages."""

from dataclasses import dataclass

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
    layers: tuple[int, ...]  # which of the problem's layers this module holds

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        problem = self.problem
        # Exact data fits TF32, so "high" lets it exercise a GPU's tensor cores.
        precision = "high" if problem.exact else "highest"
        for layer in self.layers:
            name = layer_name(layer)
            x = nn.Dense(problem.width, dtype=problem.dtype, precision=precision, name=name)(x)
            if layer < problem.layers - 1:
                x = jax.nn.relu(x) if problem.exact else jnp.tanh(x)
        return x


@dataclass(frozen=True)
class Stage:
    """Consecutive layers of the model, as pure functions to compile."""

    problem: Problem
    layers: tuple[int, ...]

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        return jnp.asarray(MLP(self.problem, self.layers).apply({"params": params}, x))

    def backward(self, params: Tree, x: jax.Array, output_grad: jax.Array) -> Tree:
        grads, input_grad = jax.vjp(self.forward, params, x)[1](output_grad)
        return {"grads": grads, "input_grad": input_grad}

    def loss(self, params: Tree, x: jax.Array, y: jax.Array) -> jax.Array:
        residual = self.forward(params, x).astype(jnp.float32) - y
        return jnp.sum(residual * residual) * self.problem.loss_scale

    def backward_from_loss(self, params: Tree, x: jax.Array, y: jax.Array) -> Tree:
        loss, (grads, input_grad) = jax.value_and_grad(self.loss, (0, 1))(params, x, y)
        return {"grads": grads, "loss": loss, "input_grad": input_grad}

    def update(self, params: Tree, moments: Tree, parts: list[Tree]) -> Tree:
        """Sums the gradients and losses of micro-batches, and takes the optimizer's step."""
        total = jax.tree.map(lambda first, *rest: sum(rest, first), *parts)
        if self.problem.optimizer == "adam":
            optimizer = optax.adam(LEARNING_RATE, ADAM_B1, ADAM_B2, ADAM_EPSILON)
        else:
            optimizer = optax.sgd(LEARNING_RATE, MOMENTUM)
        state = optax.tree_utils.tree_set(optimizer.init(params), **moments)
        updates, state = optimizer.update(total["grads"], state)
        return {
            **total,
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
    model = Stage(problem, tuple(range(problem.layers)))

    def accumulate(total: Tree, batch: tuple[jax.Array, jax.Array]) -> tuple[Tree, None]:
        loss, grads = jax.value_and_grad(model.loss)(params, *batch)
        return jax.tree.map(jax.lax.add, total, {"grads": grads, "loss": loss}), None

    zero = {"grads": jax.tree.map(jnp.zeros_like, params), "loss": jnp.float32(0)}
    total, _ = jax.lax.scan(accumulate, zero, (x, y))
    if sum_over:
        total = jax.lax.psum(total, sum_over)
    return model.update(params, moments, [total])
