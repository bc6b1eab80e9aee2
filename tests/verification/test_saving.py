"""A traced program, written as a case file, computes the same bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxcomm.device.compat import shard_map
from jaxcomm.verification.programs import sharded
from jaxcomm.verification.programs.saving import case_file
from jaxcomm.verification.programs.saving.operations import NotWritable
from jaxcomm.verification.programs.tracing.trace import VerifyRequest, trace
from jaxcomm.verification.programs.worker import load_case_file
from tests.verification.data import W, X

pytestmark = [pytest.mark.slow, pytest.mark.any_jax]
KEY = np.uint32([1, 2])


def gradient(x, mesh):
    def loss(x):
        hidden = jax.checkpoint(jax.nn.gelu)((x @ W).astype(jnp.bfloat16)).astype(jnp.float32)
        image = lax.conv(hidden[None, None], W[None, None, :2, :2], (1, 1), "SAME")
        pooled = lax.reduce_window(image, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        return jax.nn.log_softmax(pooled[0, 0])[jnp.arange(8), x[:8].argmax(1) // 2].sum()

    return jax.value_and_grad(loss)(x)


def loops(x, mesh):
    total, sums = lax.scan(lambda sum_, row: (sum_ + row, sum_), x[0], x, reverse=True)
    grown = lax.while_loop(lambda y: abs(y).max() < 50, lambda y: 2 * y, total)
    return lax.cond(total[0] > 0, jnp.sort, jnp.flip, grown), lax.top_k(sums, 2), (x > 0).all(1)


def random_numbers(x, mesh):
    keys = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(KEY), 3), 16)
    return x.at[1:3].add(1) + jax.vmap(lambda key: jax.random.normal(key, (8,)))(keys)


def collectives(x, mesh):
    def body(x):
        moved = lax.ppermute(x, "data", [(n, (n + 1) % 4) for n in range(4)])
        swapped = lax.all_to_all(moved, "data", 1, 0, tiled=True) + lax.axis_index("data")
        parts = lax.psum_scatter(swapped, "model", tiled=True)
        return lax.pmax(lax.all_gather(parts, "model"), "data") + lax.psum(x.sum(), "data")

    return shard_map(body, mesh, P("data"), P())(x)


def pmapped(x, mesh):
    return jax.pmap(lambda x: x - lax.pmean(x, "i"), "i")(x.reshape(8, 2, 8))


def traced(function, mesh):
    own = None if function is pmapped else mesh
    return trace(VerifyRequest(lambda x: function(x, mesh), (X,), own, own and (P("data"),)))[0]


@pytest.mark.parametrize("function", [gradient, loops, random_numbers, collectives, pmapped])
def test_the_file_computes_what_the_program_does(tmp_path, mesh, function, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # which undoes what loading a case adds
    program, path = traced(function, mesh), tmp_path / "case.py"
    case_file.write(str(path), "a name\nof two lines", program)
    saved = trace(load_case_file(str(path)))[0]
    ours, its = (sharded.outputs_of(each, lambda event: None) for each in (program, saved))
    assert [np.asarray(x).tobytes() for x in its] == [np.asarray(x).tobytes() for x in ours]
    assert "jaxcomm" not in path.read_text().split("\n", 2)[2]


def test_what_needs_the_users_own_python_is_refused(tmp_path, mesh):
    program = traced(lambda x, mesh: jax.pure_callback(np.sin, x, x), mesh)
    with pytest.raises(NotWritable, match="pure_callback"):
        case_file.write(str(tmp_path / "case.py"), "step", program)
    assert list(tmp_path.iterdir()) == []
