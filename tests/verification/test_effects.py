"""All that a step does is compared, and nothing of the caller's is changed or run again."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcomm
from jaxcomm.device.compat import shard_map
from tests.verification.data import W, X, miscompiled, outcome

needs_refs = pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="this JAX has no Ref")


@pytest.mark.filterwarnings("ignore:'.value' access")  # which older releases need
@pytest.mark.slow
@pytest.mark.parametrize("reduces", [True, False])
def test_what_nnx_updates_in_place_is_compared_and_the_callers_model_is_not_changed(mesh, reduces):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind JAX
    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
    before = np.array(model.kernel.value)

    @nnx.jit
    def step(model, optimizer, x):
        graph, params = nnx.split(model)

        def local(params, x):
            loss, grads = jax.value_and_grad(lambda p: (nnx.merge(graph, p)(x) ** 2).mean())(params)
            return lax.pmean(loss, "data"), lax.pmean(grads, "data") if reduces else grads

        loss, grads = shard_map(local, mesh, (P(), P("data")), P())(params, x)
        optimizer.update(*([] if hasattr(optimizer, "model") else [model]), grads)
        return loss

    report = jaxcomm.verify(
        step, model, optimizer, X, mesh=mesh, in_shardings=(P(), P(), P("data"))
    )
    assert outcome(report) == (("pass",) if reduces else ("fail", "missing-reduction"))
    assert sum(report.results[0].comparisons.values()) == 6
    assert reduces or "args[0]" in report.results[0].facts["wrong leaves"][0]
    assert np.array_equal(model.kernel.value, before) and optimizer.step.value == 0


@needs_refs
@pytest.mark.parametrize("closed_over", [False, True])
@pytest.mark.parametrize("factor", [1, 2])
def test_a_ref_is_a_result_and_keeps_its_value(mesh, closed_over, factor):
    total = jax.new_ref(jax.device_put(jnp.ones(8), NamedSharding(mesh, P())))

    def step(x, ref=total):
        ref[...] += miscompiled(factor)(jnp.tanh(x)).sum(0)

    arguments, specs = ((X,), (P("data"),)) if closed_over else ((X, total), (P("data"), None))
    report = jaxcomm.verify(step, *arguments, mesh=mesh, in_shardings=specs, diagnose=False)
    assert outcome(report) == (("pass",) if factor == 1 else ("fail", "compiler-bug"))
    assert factor == 1 or "(updated in place) is wrong" in report.findings[0].summary
    assert np.array_equal(total[...], np.ones(8))


@needs_refs
def test_a_ref_of_the_functions_own_and_one_that_expected_writes(mesh):
    def fn(calls, batches):
        calls[...] += 1
        total = jax.new_ref(jnp.zeros(8))
        lax.scan(lambda _, x: (total.__setitem__(..., total[...] + x.sum(0)), None), None, batches)
        return total[...]

    calls, specs = jax.new_ref(jnp.zeros(())), (P(), P(None, "data"))
    batches = np.stack([X, X * 3])
    report = jaxcomm.verify(fn, calls, batches, mesh=mesh, in_shardings=specs, expected=fn)
    assert (outcome(report), calls[...]) == (("pass",), 0)


@pytest.mark.parametrize("factor", [1, 2])
def test_each_callback_runs_once_even_during_a_search(mesh, factor):
    calls = []

    def fetch():
        calls.append("fetch")
        return np.float32(len(calls) / 7)

    def fn(x, w):
        def turn(x, _):
            return x * io_callback(fetch, jax.ShapeDtypeStruct((), np.float32)), None

        y = miscompiled(factor, unless_replicated=True)(jnp.tanh(lax.scan(turn, x, None, 2)[0] @ w))
        jax.debug.callback(lambda _: calls.append("log"), y.sum())
        io_callback(lambda _: calls.append("save"), None, y.sum())
        return y.sum(0)

    report = jaxcomm.verify(fn, X, W, mesh=mesh, in_shardings=(P("data"), P()))
    jax.effects_barrier()
    assert report.verdict == ("pass" if factor == 1 else "fail")
    assert sorted(calls) == ["fetch", "fetch", "log", "save"]
    assert factor == 2 or "io_callback" in report.not_tested[-1]


def test_inside_a_shard_map_each_device_gets_its_own_answer_again(mesh):
    calls = []

    def lookup(rows):
        calls.append(1)
        return rows + np.float32(len(calls))

    def local(x):
        return io_callback(lookup, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    fn = shard_map(local, mesh, P(("data", "model")), P(("data", "model")))
    assert (outcome(jaxcomm.verify(fn, X, mesh=mesh)), len(calls)) == (("pass",), 8)


def test_a_callbacks_error_is_raised_without_a_run_that_could_hang(mesh):
    def guard(x):
        raise ValueError("negative input")

    with pytest.raises(Exception, match="negative input"):
        jaxcomm.verify(
            lambda x: jax.pure_callback(guard, x, x), X, mesh=mesh, in_shardings=P("data")
        )


def test_an_attribute_that_is_set_is_compared_on_a_copy(mesh):
    class Average:
        value = 0.0

    def step(average, x):
        average.value = 0.9 * average.value + x.mean(0)

    average = Average()
    report = jaxcomm.verify(step, average, X, mesh=mesh, in_shardings=(None, P("data")))
    assert (outcome(report), vars(average)) == (("pass",), {})
