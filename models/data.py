"""Training data, made in NumPy so that one seed gives the same numbers on every JAX version."""

import functools
from collections.abc import Callable

import numpy as np

from jaxcomm.models import reference
from jaxcomm.models.problem import Array, Data, Problem, Tree, layer_name

# Permutations summed into each kernel, by attempt. With 6 layers, half of the draws would round.
_DENSITIES = (3,) * 16 + (2,) * 4


@functools.lru_cache(maxsize=4)
def solved(problem: Problem, seed: int) -> tuple[Data, Tree]:
    """Returns the problem's data and the reference's answer. Callers must not modify either."""
    rng = np.random.default_rng([seed, problem.layers, problem.exact])
    if not problem.exact:
        data = _gaussian(problem, rng)
        return data, reference.train_step(problem, data)
    for permutations in _DENSITIES:
        data = _integers(problem, rng, permutations)
        try:
            return data, reference.train_step(problem, data)
        except reference.WouldRound:
            continue
    raise reference.WouldRound(f"no exact data fits {problem}")


def _integers(problem: Problem, rng: np.random.Generator, permutations: int) -> Data:
    def within(limit: int, shape: tuple[int, ...]) -> Array:
        return rng.integers(-limit, limit + 1, shape)

    def kernel(shape: tuple[int, ...]) -> Array:
        matrix, rows = np.zeros(shape), np.arange(problem.width)
        for _ in range(permutations):
            matrix[rows, rng.permutation(rows)] += rng.choice((-1, 1), problem.width)
        return matrix

    # The momentum starts away from zero, or one step could not show that it is applied.
    trace = functools.partial(within, 100)
    x, y = within(3, (2, *problem.batch_shape)).astype(np.float32)
    params = _layers(problem, kernel, functools.partial(within, 1))
    return Data(params, {"trace": _layers(problem, trace, trace)}, x, y)


def _gaussian(problem: Problem, rng: np.random.Generator) -> Data:
    def weight(shape: tuple[int, ...]) -> Array:
        return rng.normal(0, problem.width**-0.5, shape)

    def variance(shape: tuple[int, ...]) -> Array:
        return rng.uniform(0.5, 1.5, shape) / problem.width

    moments: Tree = {"trace": _layers(problem, weight, weight)}
    if problem.optimizer == "adam":
        # From a cold start Adam divides each gradient by its own size, which turns the rounding
        # of a tiny gradient into an error of 100%. A warm state is well conditioned.
        nu = _layers(problem, variance, variance)
        moments = {"count": np.array(100, np.int32), "mu": moments["trace"], "nu": nu}
    x, y = rng.normal(size=(2, *problem.batch_shape)).astype(np.float32)
    return Data(_layers(problem, weight, weight), moments, x, y)


def _layers(
    problem: Problem,
    kernel: Callable[[tuple[int, ...]], Array],
    bias: Callable[[tuple[int, ...]], Array],
) -> Tree:
    return {
        layer_name(layer): {
            "kernel": kernel((problem.width, problem.width)).astype(np.float32),
            "bias": bias((problem.width,)).astype(np.float32),
        }
        for layer in range(problem.layers)
    }
