"""Programs that the devices run as written, and that say the wrong thing."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxcomm
from jaxcomm.device.compat import shard_map
from tests.verification.data import W, X, needs_explicit_axes, outcome

pytestmark = pytest.mark.slow

WARNS = ("warn", "mesh-dependent")
ALLOW = "--allow 'mesh-dependent:<lambda>:data'"
KEY = jax.random.PRNGKey(0)


def gradient(w, x):
    return jax.grad(lambda w: (jnp.tanh(x @ w) ** 2).mean())(w)


def own_key():
    return jax.random.fold_in(KEY, lax.axis_index("data"))


def dropped(x, key):
    return x * jax.random.bernoulli(key, 0.8, x.shape)


def verify(mesh, local, out=None, **options):
    fn = jax.jit(shard_map(local, mesh, (P(), P("data")), out or P()))
    return jaxcomm.verify(fn, W, X, mesh=mesh, in_shardings=(P(), P("data")), **options)


SLIPS = {
    "it is 4 times": lambda w, x: lax.psum(gradient(w, x), "data"),
    "its update is 4 times": lambda w, x: w - 0.01 * lax.psum(gradient(w, x), "data"),
    "it is 1/4 of": lambda w, x: lax.pmean((x @ w).sum(0), "data"),
    "'model': over 2 devices it is 2 times": lambda w, x: lax.psum(x.T @ x, ("data", "model")),
    "over one shard": lambda w, x: lax.pmean(gradient(w, x - x.mean(0)), "data"),
    "the norm for clipping": lambda w, x: lax.psum((g := x.T @ x) / jnp.linalg.norm(g), "data"),
    "same random numbers": lambda w, x: lax.pmean(gradient(w, dropped(x, KEY)), "data"),
    "is 4 times what": lambda w, x: lax.psum(0.25 * (x @ w)[:, :4].mean(1).mean(), "data"),
    "devices it is 4 times": lambda w, x: lax.psum(
        (jax.random.bernoulli(own_key(), 0.15, x.shape) * x * x).mean(), "data"
    ),
    "4 times what": lambda w, x: lax.psum(gradient(w, dropped(x, own_key())), "data"),
    "psum for pmean": lambda w, x: lax.psum(
        gradient(*(a.astype("bfloat16") for a in (w, x))), "data"
    ),
}


@pytest.mark.parametrize("words", SLIPS)
def test_a_slip_warns_with_its_ratio_and_its_likely_reason(mesh, words):
    report = verify(mesh, SLIPS[words])
    assert (outcome(report), report.exit_code) == (WARNS, 0)
    (found,) = report.findings
    assert words in " ".join((found.summary, *found.evidence))
    assert found.operation.file == __file__


@pytest.mark.parametrize(
    "local",
    [
        lambda w, x, mesh: lax.psum(x.reshape(16 // mesh.shape["data"], 8).sum(0), "data"),
        lambda w, x, mesh: lax.pmean(gradient(w, dropped(x, own_key())), "data"),
        lambda w, x, mesh: lax.pmean(gradient(dropped(w, KEY), x), "data"),
    ],
    ids=["mesh.shape", "own keys", "one mask for the weights"],
)
def test_healthy_programs_are_tried_with_size_one_and_pass(mesh, local):
    report = verify(mesh, lambda w, x: local(w, x, mesh))
    assert (outcome(report), report.not_tested[1:]) == (("pass",), ())
    assert mesh.shape["data"] == 4


@pytest.mark.parametrize(
    ("local", "reason"),
    [
        (lambda w, x: x.reshape(4, 8), "does not run with size 1"),
        (lambda w, x: x.sum(keepdims=True), "the shape of its result changes"),
    ],
)
def test_where_size_one_has_no_meaning_the_report_says_so(mesh, local, reason):
    report = verify(mesh, local, P("data"))
    assert outcome(report) == ("pass",) and reason in report.not_tested[1]


def test_a_size_that_is_written_as_a_number_depends_on_the_mesh_and_may_be_allowed(mesh):
    report = verify(mesh, lambda w, x: lax.psum(gradient(w, x), "data") / 4)
    assert outcome(report) == WARNS and report.findings[0].allow_with == ALLOW


def test_a_leaf_that_changes_with_every_trace_does_not_warn(mesh):
    traces = itertools.count()
    assert verify(mesh, lambda w, x: lax.psum(x.sum(), "data") + next(traces)).verdict == "pass"


def test_a_small_slip_is_seen_in_bfloat16_and_one_against_expected_is_not_silent(mesh):
    def local(w, x):
        return (x + 0.01 * x.mean(0)).astype("bfloat16")

    assert outcome(verify(mesh, local, P("data"))) == WARNS

    def deep(w, x):
        x, w = x.astype("bfloat16"), w.astype("bfloat16")
        return lax.pmean(jnp.exp(jnp.sin(jnp.sin(x @ w) @ w)), "data").astype("float32")

    right = jax.jit(shard_map(deep, mesh, (P(), P("data")), P()))(W, X)
    assert verify(mesh, deep, expected=lambda w, x: 1.06 * right).verdict != "pass"


@pytest.mark.parametrize("reduce", [lax.pmean, lax.psum])
def test_a_pmaps_arguments_may_be_unmapped_or_a_mask_of_ones(reduce):
    def loss(w, x, mask):
        return reduce(((x @ w).sum(1) ** 2 * mask).sum() / mask.sum(), "i")

    fn, mask = jax.pmap(loss, "i", in_axes=(None, 0, 0)), np.ones((8, 2), np.float32)
    report = jaxcomm.verify(fn, W, X.reshape(8, 2, 8), mask)
    assert (outcome(report), report.not_tested[1:]) == (
        WARNS if reduce is lax.psum else ("pass",),
        (),
    )


def test_a_pipeline_whose_stages_take_a_slice_each_depends_on_the_mesh(mesh):
    def stages(weights, x):
        for _ in range(count := lax.psum(1, "data")):
            x = lax.ppermute(x @ weights[0], "data", [(n, (n + 1) % count) for n in range(count)])
        return lax.psum(x * (lax.axis_index("data") == 0), "data")

    fn = shard_map(stages, mesh, (P("data"), P()), P())
    report = jaxcomm.verify(fn, np.stack([W / n for n in (2, 3, 4, 5)]), X, mesh=mesh)
    assert outcome(report) == WARNS


def test_equal_draws_are_found_where_the_shapes_are_written_out(mesh):
    report = verify(mesh, lambda w, x: x + jax.random.normal(KEY, (4, 8)), P("data"))
    assert outcome(report) == WARNS and "fold_in" in report.findings[0].evidence[0]


def test_the_user_may_mean_it(mesh):
    assert outcome(verify(mesh, SLIPS["it is 4 times"], mesh_dependent=True)) == ("pass",)


@needs_explicit_axes
def test_a_gradient_that_shard_map_has_summed_already(mesh):
    def mapped(local, out):
        return jax.shard_map(local, mesh=mesh, in_specs=(P(), P("data")), out_specs=out)

    twice = mapped(lambda w, x: lax.pmean(gradient(w, x), "data"), P())
    assert "4 times" in jaxcomm.verify(twice, W, X, mesh=mesh).findings[0].summary

    each_row = mapped(jax.vmap(jax.grad(jnp.vdot), (None, 0)), P("data"))
    assert outcome(jaxcomm.verify(each_row, W[0], X, mesh=mesh)) == WARNS
    report = jaxcomm.verify(each_row, W[0], X, mesh=mesh, expected=lambda w, x: x)
    assert outcome(report) == ("fail", "unexpected-result")
    assert "depends on the size of axis 'data'" in report.findings[0].evidence[0]


def test_rbg_keys_that_give_other_numbers_are_no_missing_reduction(mesh):
    def draw(words):
        return jax.vmap(jax.random.bits)(jax.random.wrap_key_data(words, impl="rbg"))

    words, fn = (
        np.arange(64, dtype=np.uint32).reshape(16, 4),
        shard_map(draw, mesh, P("data"), P("data")),
    )
    assert outcome(jaxcomm.verify(fn, words, mesh=mesh, expected=draw)) == (
        "fail",
        "unexpected-result",
    )


@pytest.mark.parametrize(
    ("reduce", "words"),
    [(lax.pmean, None), (lax.psum, "4 times"), (lambda g, _: g, "replicas come out different")],
)
def test_a_pmap_is_compared_with_one_replica_with_the_whole_batch(reduce, words):
    def step(w, x):
        return w - reduce(gradient(w, x), "i"), x.mean()

    report = jaxcomm.verify(jax.pmap(step, "i"), np.stack([W] * 4), X.reshape(4, 4, 8))
    assert outcome(report) == (WARNS if words else ("pass",))
    assert (
        words in report.findings[0].summary if words else "result[1] with" in report.not_tested[1]
    )
