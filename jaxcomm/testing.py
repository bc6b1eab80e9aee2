"""Helpers for users' own tests. Unlike the rest of the public interface, this imports JAX."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

from jaxcomm.models.data import solved
from jaxcomm.models.mlp import MLP
from jaxcomm.models.problem import Problem
from jaxcomm.reports.render import lines
from jaxcomm.verification.in_process import verify

__all__ = ["assert_allclose", "assert_sharding_invariant", "get_mlp_train_state_and_step"]

Batch = Mapping[str, jax.Array]


def assert_allclose(x: Any, y: Any, rtol: float = 1e-4, atol: float = 1e-4) -> None:
    """Asserts that two pytrees have the same leaves with close values, like Alpa's helper.

    Unlike Alpa's, it names the leaf that differs, and refuses NaN and trees without leaves.
    """
    left, right = _leaves_by_path(x), _leaves_by_path(y)
    if left.keys() != right.keys():
        unmatched = ", ".join(sorted(left.keys() ^ right.keys()))
        raise AssertionError(f"the trees differ in structure, at {unmatched}")
    if not left:
        raise AssertionError("the trees have no leaves to compare")
    for path, leaf in left.items():
        got, want = _as_numpy(leaf), _as_numpy(right[path])
        if got.shape != want.shape:
            raise AssertionError(f"leaf {path} has shape {got.shape} against {want.shape}")
        np.testing.assert_allclose(got, want, rtol, atol, equal_nan=False, err_msg=f"leaf {path}")


def assert_sharding_invariant(
    fn: Callable[..., Any],
    *args: Any,
    mesh: jax.sharding.Mesh | Mapping[str, int] | None = None,
    in_shardings: Any = None,
    out_shardings: Any = None,
    expected: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> None:
    """Runs jaxcomm.verify. Raises AssertionError if it fails or has no verdict; relays warnings."""
    __tracebackhide__ = True
    report = verify(
        fn,
        *args,
        mesh=mesh,
        in_shardings=in_shardings,
        out_shardings=out_shardings,
        expected=expected,
        **kwargs,
    )
    text = "\n".join(lines.as_text(line) for f in report.findings for line in lines.finding(f))
    if report.exit_code:
        raise AssertionError(text or report.summary)
    if report.verdict == "warn":
        warnings.warn(text, stacklevel=2)


def get_mlp_train_state_and_step(
    batch_size: int, hidden_size: int, num_layers: int = 4
) -> tuple[TrainState, dict[str, jax.Array], Callable[[TrainState, Batch], tuple[TrainState, Any]]]:
    """Returns `state, batch, train_step` for an MLP under SGD with momentum, like Alpa's helper.

    `batch` holds "x" and "y". `train_step(state, batch)` returns the new state and the loss.
    """
    if min(batch_size, hidden_size, num_layers) < 1:
        raise ValueError("batch_size, hidden_size and num_layers must be positive")
    problem = Problem(False, num_layers, hidden_size, batch_size, micro_batches=1)
    data, _ = solved(problem, 0)
    state = TrainState.create(
        apply_fn=MLP(problem).apply,
        params={"params": jax.tree.map(jnp.array, data.params)},
        tx=optax.sgd(1e-2, momentum=0.9),
    )

    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, jax.Array]:
        def loss(params: Any) -> jax.Array:
            return jnp.mean((state.apply_fn(params, batch["x"]) - batch["y"]) ** 2)

        value, grads = jax.value_and_grad(loss)(state.params)
        return state.apply_gradients(grads=grads), value

    return state, {"x": jnp.array(data.x[0]), "y": jnp.array(data.y[0])}, train_step


def _leaves_by_path(tree: Any) -> dict[str, Any]:
    flat, _ = jax.tree_util.tree_flatten_with_path(tree)
    return {jax.tree_util.keystr(path) or "(root)": leaf for path, leaf in flat}


def _as_numpy(leaf: Any) -> np.ndarray[Any, Any]:
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    array = np.asarray(leaf)
    # NumPy's own comparison does not know bfloat16 and its relatives.
    return array.astype(np.float64) if jnp.issubdtype(array.dtype, jnp.floating) else array
