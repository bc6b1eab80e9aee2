"""The train step in float64 NumPy. It shares no code with JAX, Flax or Optax."""

from collections.abc import Callable

import numpy as np

from jaxcomm.models.problem import (
    ADAM_B1,
    ADAM_B2,
    ADAM_EPSILON,
    LEARNING_RATE,
    MOMENTUM,
    Array,
    Data,
    Problem,
    Tree,
    as_float64,
    layer_name,
)

# TF32, which GPUs use for float32 products, keeps 11 significant bits.
_OPERAND_LIMIT = 2.0**11
# Float32 holds integers up to 2**24. Tensor cores get two bits of room, as they align addends
# by truncation.
_SUM_LIMIT = 2.0**24
_PRODUCT_SUM_LIMIT = 2.0**22


class WouldRound(ArithmeticError):
    """The data of an exact problem leaves the range in which float32 cannot round."""


def train_step(problem: Problem, data: Data) -> Tree:
    """Runs one step. For an exact problem it also proves that no order of summation can round."""
    product = _exact_product if problem.exact else np.matmul
    params = as_float64(data.params)
    layers = [params[layer_name(layer)] for layer in range(problem.layers)]
    rows = (problem.batch, problem.width)

    inputs = [as_float64(data.x).reshape(rows)]
    for layer in layers[:-1]:
        z = product(inputs[-1], layer["kernel"]) + layer["bias"]
        inputs.append(np.maximum(z, 0) if problem.exact else np.tanh(z))
    output = product(inputs[-1], layers[-1]["kernel"]) + layers[-1]["bias"]
    residual = output - data.y.reshape(rows)
    loss = np.sum(residual**2) * problem.loss_scale

    grads: Tree = {}
    delta = 2 * residual * problem.loss_scale
    for index in reversed(range(problem.layers)):
        h = inputs[index]
        bias_grad = product(np.ones(problem.batch), delta)
        grads[layer_name(index)] = {"kernel": product(h.T, delta), "bias": bias_grad}
        delta = product(delta, layers[index]["kernel"].T) * (h > 0 if problem.exact else 1 - h**2)

    optimize = _sgd if problem.optimizer == "sgd" else _adam
    updates, moments = optimize(grads, as_float64(data.moments))
    stepped = _map(np.add, params, updates)
    if problem.exact:
        if loss >= _SUM_LIMIT:
            raise WouldRound("the loss is too large")
        _map(_require_float32, {"updates": updates, "params": stepped, "moments": moments})
    return {"grads": grads, "loss": loss, "updates": updates, "params": stepped, "moments": moments}


def _sgd(grads: Tree, moments: Tree) -> tuple[Tree, Tree]:
    trace = _map(lambda g, t: g + MOMENTUM * t, grads, moments["trace"])
    return _map(lambda t: -LEARNING_RATE * t, trace), {"trace": trace}


def _adam(grads: Tree, moments: Tree) -> tuple[Tree, Tree]:
    count = moments["count"] + 1
    mu = _map(lambda g, m: ADAM_B1 * m + (1 - ADAM_B1) * g, grads, moments["mu"])
    nu = _map(lambda g, v: ADAM_B2 * v + (1 - ADAM_B2) * g**2, grads, moments["nu"])

    def update(m: Array, v: Array) -> Array:
        denominator = np.sqrt(v / (1 - ADAM_B2**count)) + ADAM_EPSILON
        return np.asarray(-LEARNING_RATE * m / (1 - ADAM_B1**count) / denominator)

    return _map(update, mu, nu), {"count": count, "mu": mu, "nu": nu}


def _exact_product(a: Array, b: Array) -> Array:
    if max(np.abs(a).max(), np.abs(b).max()) > _OPERAND_LIMIT:
        raise WouldRound("an operand does not fit TF32")
    if (np.abs(a) @ np.abs(b)).max() >= _PRODUCT_SUM_LIMIT:
        raise WouldRound("a partial sum does not fit float32")
    return np.asarray(a @ b)


def _require_float32(values: Array) -> Array:
    if not np.array_equal(values, values.astype(np.float32)):
        raise WouldRound("the optimizer's step does not fit float32")
    return values


def _map(function: Callable[..., Array], *trees: Tree) -> Tree:
    def at(key: str) -> Tree | Array:
        children = [tree[key] for tree in trees]
        return _map(function, *children) if isinstance(children[0], dict) else function(*children)

    return {key: at(key) for key in trees[0]}
