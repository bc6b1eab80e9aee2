"""jaxcomm.verify and its assertion, on functions as users write them."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcomm
from jaxcomm.device import compat
from jaxcomm.device.compat import shard_map
from jaxcomm.testing import assert_sharding_invariant
from tests.command import LIMIT, environment
from tests.verification.data import W, X
from tools.benchmark import healthy


def wrong_on_some_devices(x, mesh):
    """Claims that a value is replicated when it is not."""
    return shard_map(lambda rows: rows.sum(0), mesh, P("data"), P())(x)


@pytest.mark.parametrize(
    ("name", "dtype"), [("Transformer", "bfloat16"), ("ReLU network", "float32")]
)
@pytest.mark.slow
def test_a_healthy_step_under_adam_passes(name, dtype):
    model = healthy.MODELS[name]
    if name == "Transformer":  # the benchmark runs both its layers
        model = replace(model, module=partial(model.module, layers=1))
    arguments = model.arguments(dtype, 3)
    specs = healthy.specs(arguments[0])
    report = jaxcomm.verify(healthy.train_step, *arguments, mesh=healthy.MESH, in_shardings=specs)
    assert (report.verdict, report.findings) == ("pass", ())
    assert report.results[0].comparisons["calibrated"] > 4
    assert "all-reduce" in report.results[0].facts["collectives"]["fn"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_dropped_all_reduce_names_the_leaf_the_devices_and_the_line(mesh, dtype):
    def gradient(w, x):
        return jax.grad(lambda w: jnp.tanh(x @ w).mean())(w)

    def step(w, x, reduce):
        grad = shard_map(lambda w, x: reduce(gradient(w, x)), mesh, (P(), P("data")), P())(w, x)
        return {"w": w - grad, "norm": jnp.abs(x).max()}

    def verify(reduce):
        w, x = (jnp.asarray(each, dtype) for each in (W / 8, X))
        return jaxcomm.verify(step, w, x, reduce, mesh=mesh, in_shardings=(P(), P("data"), None))

    assert verify(lambda grad: lax.pmean(grad, "data")).verdict == "pass"
    report = verify(lambda grad: grad)
    (finding,) = report.findings
    assert (report.exit_code, finding.cause, finding.devices) == (1, "missing-reduction", ())
    assert "result['w'] is wrong when sharded, on devices 2-7" in finding.summary
    assert f"first to diverge: shard_map, at {__file__}:" in finding.evidence[0]
    assert "grad = shard_map(" in finding.evidence[1]


def test_an_error_of_one_part_in_ten_thousand_fails(mesh):
    def skewed(x, w):
        def skew(y):
            return y * (1 + 1e-4 * lax.axis_index("model"))

        return shard_map(skew, mesh, P("data"), P("data"))(jnp.tanh(x @ w))

    report = jaxcomm.verify(skewed, X, W, mesh=mesh, in_shardings=(P("data"), P("model")))
    assert report.verdict == "fail"
    assert "result shard [0:4, :] on device 1" in "".join(report.findings[0].evidence)


def test_the_first_wrong_operation_is_found_inside_a_scan_and_a_jit(mesh):
    @jax.jit
    def turn(total, x):
        scaled = total * 0.5
        summed = wrong_on_some_devices(x, mesh)
        return scaled + summed, ()

    def fn(xs):
        return lax.scan(turn, jnp.zeros(8), xs)[0]

    report = jaxcomm.verify(fn, np.stack([X, X + 1]), mesh=mesh, in_shardings=P(None, "data"))
    assert report.results[0].facts["divergence"]["operation"] == "shard_map"
    assert "rows.sum(0)" in report.findings[0].evidence[1]


def test_keys_integers_control_flow_and_static_values_work(mesh):
    def fn(key, x, size, options):
        key, own = jax.random.split(key)
        x = lax.with_sharding_constraint(x, P("data", "model"))
        x = lax.while_loop(lambda x: jnp.abs(x).sum() < 1e3, lambda x: x * 1.7, x)
        x = lax.cond(x.sum() > 0, jnp.sin, jax.checkpoint(jax.nn.relu), x)
        shift = jax.random.randint(own, (), 0, 5)
        return key, x.reshape(size, -1).sum(0), (x > options["limit"]).sum() + shift, None

    options = {"limit": 0.25, "name": "text"}
    specs = (P(), P("data"), None, None)
    report = jaxcomm.verify(fn, jax.random.key(0), X, 4, options, mesh=mesh, in_shardings=specs)
    assert (report.verdict, sum(report.results[0].comparisons.values())) == ("pass", 3)


def test_sharded_and_donated_arguments_are_used_as_they_are_and_survive(mesh):
    x = jax.device_put(X, NamedSharding(mesh, P("data")))
    w = jax.device_put(W, NamedSharding(mesh, P("model")))
    report = jaxcomm.verify(jax.jit(lambda x: x @ w / x.std(), donate_argnums=0), x)
    assert report.verdict == "pass"
    assert report.results[0].devices == tuple(range(8))
    np.testing.assert_array_equal(x, X)


def test_a_mesh_made_by_jax_works_inside_its_own_context():
    mesh = jax.make_mesh((4, 2), ("data", "model"))
    with jax.set_mesh(mesh) if hasattr(jax, "set_mesh") else mesh:
        x = jax.device_put(X, NamedSharding(mesh, P("data", "model")))
        report = jaxcomm.verify(lambda x: jnp.exp(x - x.mean(0)).sum(1), x)
    assert (report.verdict, report.findings) == ("pass", ())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_drift_of_a_long_sum_is_no_alarm(mesh, dtype):
    x = jnp.full((1 << 16, 4), 0.1, dtype)
    total = jax.grad(lambda bias, x: ((x + bias) * x).sum(dtype=jnp.float32))
    specs = (P(), P(("data", "model")))
    assert (
        jaxcomm.verify(total, jnp.zeros(4, dtype), x, mesh=mesh, in_shardings=specs).exit_code == 0
    )


def test_a_function_that_is_not_sharded_is_a_warning(mesh):
    for where in ({}, {"mesh": mesh}):
        report = jaxcomm.verify(jnp.sin, X, **where)
        assert (report.verdict, report.findings[0].cause) == ("warn", "not-sharded")
    with pytest.warns(UserWarning, match="not sharded at all"):
        assert_sharding_invariant(jnp.sin, X, mesh=mesh)


def test_the_assertion_tells_the_finding(mesh):
    assert_sharding_invariant(jnp.sum, X, mesh=mesh, in_shardings=P("data"))
    with pytest.raises(AssertionError, match="first to diverge: shard_map"):
        assert_sharding_invariant(lambda x: wrong_on_some_devices(x, mesh), X, mesh=mesh)


@pytest.mark.parametrize(
    ("fn", "settings", "message"),
    [
        (lambda x: jnp.log(x - 1), {}, "holds NaN"),
        (lambda x: None, {}, "no array"),
        (jnp.sin, {"mesh": {"a": 16}}, "needs 16 devices"),
        (jnp.sin, {"mesh": None, "in_shardings": P("a")}, "a mesh is needed"),
        (lambda x: (x, x), {"out_shardings": (P(), P(), P())}, "does not fit"),
    ],
)
def test_what_cannot_be_judged_never_passes(mesh, fn, settings, message):
    with pytest.raises(jaxcomm.UsageError, match=message):
        jaxcomm.verify(fn, X, **{"mesh": mesh, **settings})


def run_pytest(folder, source, *options):
    (folder / "test_own.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-p", "jaxcomm.pytest_plugin", *options]
    env = environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, JAX_PLATFORMS="cpu")
    return subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, timeout=LIMIT
    )


@pytest.mark.slow
def test_the_plugin_gives_devices_and_a_mesh(tmp_path):
    (tmp_path / "conftest.py").write_text("import jax\njax.devices()\n")
    source = (
        "def test(jaxcomm_mesh):\n    assert dict(jaxcomm_mesh.shape) == dict(data=3, model=2)\n"
    )
    assert run_pytest(tmp_path, source, "--jaxcomm-devices", "6").returncode == 0
    assert "run pytest with --jaxcomm-devices N" in run_pytest(tmp_path, source).stdout


def test_the_plugin_does_nothing_unless_asked(tmp_path):
    source = (
        "import os, sys\ndef test():\n    assert 'jax' not in sys.modules\n"
        "    assert 'device_count' not in os.environ.get('XLA_FLAGS', '')\n"
    )
    assert run_pytest(tmp_path, source).returncode == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "int32"])
def test_copies_that_differ_fail_even_within_the_noise(mesh, dtype):
    def own(x, w):
        logits = jnp.tanh(x.astype("bfloat16") @ w.astype("bfloat16"))
        return (logits > 0).sum() if dtype == "int32" else 2 + logits.mean() / 4

    fn = shard_map(own, mesh, (P("data"), P()), P())
    assert jaxcomm.verify(fn, X, W, mesh=mesh).findings[0].cause == "missing-reduction"


def test_expected_catches_a_sum_for_a_mean(mesh):
    fn = shard_map(lambda x: lax.psum(x.mean(0), "data"), mesh, P("data"), P())
    assert jaxcomm.verify(fn, X, mesh=mesh, expected=lambda x: x.mean(0)).verdict == "fail"
    assert jaxcomm.verify(fn, X, mesh=mesh, expected=lambda x: 4 * x.mean(0)).verdict == "pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (
            jnp.zeros(2, "bfloat16")
            .at[jnp.zeros(x.size, int)]
            .add(0.1 + 0 * x.ravel().astype("bfloat16"))
        ),
        lambda x: (x * 9999).round().T @ (x * 7777).round(),
        lambda x: jnp.fft.fft((x * 99).round().astype("complex64") + 500, axis=0),
        lambda x: x + np.random.default_rng().random(),
        lambda x: jax.jit(lambda x, n: x.reshape(n, -1), static_argnums=1)(x, 4),
        lambda x: jax.grad(lambda x, n: (x * n).sum(), (0, 1), allow_int=True)(x, x.astype(int)),
    ],
    ids=[
        "repeated indices",
        "large whole numbers",
        "fft of whole numbers",
        "another trace each time",
        "static",
        "float0",
    ],
)
def test_awkward_but_healthy_functions_pass(mesh, fn):
    x = np.tile(X, (16, 1))
    assert jaxcomm.verify(fn, x, mesh=mesh, in_shardings=P("data")).exit_code == 0


@pytest.mark.parametrize(
    "local",
    [lambda x: 1 - 1e-5 * x.mean(0), lambda x: jnp.where(W[0] > 0, x, -np.inf).max(0)],
    ids=["under a small learning rate", "beside infinities"],
)
def test_a_missing_reduction_is_no_compiler_bug(mesh, local):
    report = jaxcomm.verify(shard_map(local, mesh, P("data"), P()), X, mesh=mesh)
    assert report.findings[0].cause == "missing-reduction"


def test_wrong_complex_values_are_described(mesh):
    fn = shard_map(lambda x: x.sum(0), mesh, P("data"), P())
    with compat.with_float64():
        report = jaxcomm.verify(fn, X.astype(np.complex128) * (1 + 1j), mesh=mesh)
    assert report.verdict == "fail" and "j, expected" in "".join(report.findings[0].evidence)
