"""Programs that the devices run as written, and that say the wrong thing."""

import functools
import itertools
import linecache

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

FAILS = ("fail", "mesh-dependent")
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
def test_a_slip_fails_with_its_ratio_and_its_likely_reason(mesh, words):
    report = verify(mesh, SLIPS[words])
    assert (outcome(report), report.exit_code) == (FAILS, 1)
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
    assert outcome(report) == FAILS and report.findings[0].allow_with == ALLOW


def test_a_leaf_that_changes_with_every_trace_does_not_warn(mesh):
    traces = itertools.count()
    assert verify(mesh, lambda w, x: lax.psum(x.sum(), "data") + next(traces)).verdict == "pass"


def test_a_small_slip_is_seen_in_bfloat16_and_one_against_expected_is_not_silent(mesh):
    def local(w, x):
        return (x + 0.01 * x.mean(0)).astype("bfloat16")

    assert outcome(verify(mesh, local, P("data"))) == FAILS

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
        FAILS if reduce is lax.psum else ("pass",),
        (),
    )


def test_a_pipeline_whose_stages_take_a_slice_each_is_written_for_its_size(mesh):
    def stages(weights, x):
        for _ in range(count := lax.psum(1, "data")):
            x = lax.ppermute(x @ weights[0], "data", [(n, (n + 1) % count) for n in range(count)])
        return lax.psum(x * (lax.axis_index("data") == 0), "data")

    fn = shard_map(stages, mesh, (P("data"), P()), P())
    report = jaxcomm.verify(fn, np.stack([W / n for n in (2, 3, 4, 5)]), X, mesh=mesh)
    assert outcome(report) == ("pass",) and "one row of its shard" in report.not_tested[1]


def test_equal_draws_are_found_where_the_shapes_are_written_out(mesh):
    report = verify(mesh, lambda w, x: x + jax.random.normal(KEY, (4, 8)), P("data"))
    assert outcome(report) == FAILS and "fold_in" in report.findings[0].evidence[0]


def test_the_user_may_mean_it(mesh):
    assert outcome(verify(mesh, SLIPS["it is 4 times"], mesh_dependent=True)) == ("pass",)


@needs_explicit_axes
def test_a_gradient_that_shard_map_has_summed_already(mesh):
    def mapped(local, out):
        return jax.shard_map(local, mesh=mesh, in_specs=(P(), P("data")), out_specs=out)

    twice = mapped(lambda w, x: lax.pmean(gradient(w, x), "data"), P())
    assert "4 times" in jaxcomm.verify(twice, W, X, mesh=mesh).findings[0].summary

    each_row = mapped(jax.vmap(jax.grad(jnp.vdot), (None, 0)), P("data"))
    assert outcome(jaxcomm.verify(each_row, W[0], X, mesh=mesh)) == FAILS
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
    assert outcome(report) == (FAILS if words else ("pass",))
    assert (
        words in report.findings[0].summary if words else "result[1] with" in report.not_tested[1]
    )


def line_of(report):
    (found,) = report.findings
    return linecache.getline(found.operation.file, found.operation.line), found.operation.name


def test_the_finding_names_the_collective_or_the_statistic_by_its_own_line(mesh):
    def halved(w, x):
        scale = lax.pmean(x.mean(), "data")
        partial = lax.pmean(x.T @ x, "data")
        return jnp.tanh(scale + partial)

    def centred(w, x):
        h = x @ w
        middle = h.mean(0)
        return lax.pmean(jnp.mean((h - middle) ** 2), "data")

    def clipped(w, x):
        g = gradient(w, x)
        norm = jnp.sqrt((g * g).sum())
        return lax.pmean(g / norm, "data")

    def positioned(w, x):
        places = jnp.arange(len(x))
        return lax.psum(x.T @ jnp.sin(places), "data")

    for local, code, name in (
        (positioned, "places =", "iota"),
        (halved, "partial =", "pmean"),
        (centred, "middle =", "mean"),
        (clipped, "norm =", "gradient"),
    ):
        line, named = line_of(verify(mesh, local))
        assert (code in line, named) == (True, name)


DEVICES = len(jax.devices()) // 2
PER_DEVICE = 16 // DEVICES
ACCUMULATED = 4


@pytest.mark.parametrize(
    ("local", "verdict"),
    [
        (lambda w, x: lax.psum(gradient(w, x), "data") / DEVICES, ("pass",)),
        (lambda w, x: lax.psum(gradient(w, x) / (3 * DEVICES), "data"), ("pass",)),
        (lambda w, x: lax.psum(x.sum(), "data") / (len(x) * jax.device_count()), ("pass",)),
        (lambda w, x: lax.psum(x.sum(), "data") / (PER_DEVICE * DEVICES), ("pass",)),
        (lambda w, x: lax.psum(lax.psum(gradient(w, x), "data"), "data") / DEVICES, FAILS),
        (lambda w, x: lax.psum(gradient(w, x), "data") / ACCUMULATED, FAILS),
    ],
)
def test_a_number_is_the_size_of_the_mesh_only_if_it_was_counted(mesh, local, verdict):
    assert outcome(verify(mesh, local)) == verdict


@pytest.mark.any_jax
def test_a_shard_map_that_only_hands_data_on_is_taken_as_written(mesh):
    def hand_on(block):
        count = lax.psum(1, "data")
        block = lax.ppermute(block, "data", [(n, (n + 1) % count) for n in range(count)])
        return jnp.where(lax.axis_index("data") == 0, 0, block)

    def pipeline(reduce, x):
        def tick(x, _):
            return jnp.sin(shard_map(hand_on, mesh, P("data"), P("data"))(x)), None

        x = lax.scan(tick, x, length=2)[0]
        return shard_map(lambda x: reduce(x.mean(), "data"), mesh, P("data"), P())(x)

    for reduce, verdict in ((lax.pmean, ("pass",)), (lax.psum, FAILS)):
        fn = jax.value_and_grad(functools.partial(pipeline, reduce))
        report = jaxcomm.verify(fn, X, mesh=mesh)
        assert (outcome(report), report.not_tested[1:]) == (verdict, ())


@pytest.mark.parametrize(("reduce", "verdict"), [(lax.pmean, ("pass",)), (lax.psum, FAILS)])
def test_a_pmap_may_scan_over_as_many_batches_as_it_has_devices(reduce, verdict):
    def epoch(w, batches):
        def one(w, x):
            return w - reduce(gradient(w, x), "i"), lax.pmean(x.mean(), "i")

        w, losses = lax.scan(one, w, batches)
        return w, losses[-1]

    batches = np.random.default_rng(0).standard_normal((4, 4, 3, 8), np.float32)
    assert outcome(jaxcomm.verify(jax.pmap(epoch, "i"), np.stack([W] * 4), batches)) == verdict


@pytest.mark.parametrize(("reduce", "verdict"), [(lax.pmean, ("pass",)), (lax.psum, FAILS)])
def test_a_pmap_that_makes_its_own_data_has_its_gradients_tested(reduce, verdict):
    def step(w, key):
        x = jax.random.normal(key, (4, 8)) + jnp.arange(8.0)
        return w - reduce(gradient(w / 9, x), "i"), lax.psum(jnp.ones(()) * len(x), "i")

    report = jaxcomm.verify(jax.pmap(step, "i"), np.stack([W] * 4), jax.random.split(KEY, 4))
    assert outcome(report) == verdict


@pytest.mark.parametrize(("key", "verdict"), [(lambda: KEY, FAILS), (own_key, ("pass",))])
def test_noise_that_each_device_adds_to_its_own_sum_needs_its_own_key(mesh, key, verdict):
    def local(w, x):
        return lax.pmean((x.T @ x + jax.random.normal(key(), w.shape)) / len(x), "data")

    report = verify(mesh, local)
    assert outcome(report) == verdict and all("one key" in x.summary for x in report.findings)


def test_a_shared_key_is_not_blamed_for_a_difference_that_stays_without_the_noise(mesh):
    def local(w, x):
        noisy = x.T @ x + jax.random.normal(KEY, w.shape)
        return lax.psum(noisy / jnp.linalg.norm(noisy), "data")

    (found,) = verify(mesh, local).findings
    assert found.cause == "mesh-dependent" and "one key" not in found.summary


@pytest.mark.parametrize(("axis", "verdict"), [(None, FAILS), ("i", ("pass",))])
def test_running_statistics_that_drift_apart_are_named_with_the_line_of_the_norm(axis, verdict):
    from flax import linen

    def step(variables, x):
        norm = linen.BatchNorm(False, axis_name=axis)
        return norm.apply(variables, x, mutable="batch_stats")

    variables = jax.tree.map(lambda x: np.stack([x] * 4), linen.BatchNorm(False).init(KEY, X))
    report = jaxcomm.verify(jax.pmap(step, "i"), variables, X.reshape(4, 4, 8))
    assert outcome(report) == verdict
    for found in report.findings:
        assert "normalization.py" in str(found.evidence) and "drift apart" in str(found.evidence)
        assert "norm.apply" in line_of(report)[0]


@needs_explicit_axes
def test_copies_that_differ_although_check_vma_is_on_are_a_bug_of_jax(mesh):
    def loss(gain, x):
        scaled = lax.cond(lax.axis_index("data") == 0, lambda g: g / 4, lambda g: 2 * g, gain)
        return jnp.sum(x * scaled)[None]

    mapped = jax.shard_map(loss, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    fn = jax.jit(jax.grad(lambda gain, x: mapped(gain, x).sum()))
    copies = {shard.data.tobytes() for shard in fn(W[0], X).addressable_shards}
    report = jaxcomm.verify(fn, W[0], X, mesh=mesh, mesh_dependent=True)
    assert outcome(report) == (("fail", "compiler-bug") if len(copies) > 1 else ("pass",))
    assert all("lax.cond" in line_of(report)[0] for _ in report.findings)


@pytest.mark.parametrize(("own", "verdict"), [(False, FAILS), (True, ("pass",))])
def test_replicas_that_began_apart_fail_unless_each_takes_its_own_part(own, verdict):
    def step(w, x):
        whole = lax.all_gather(w, "i", tiled=True) if own else w
        g = lax.pmean(gradient(whole, x), "i")
        return 0.9 * w - (lax.dynamic_slice_in_dim(g, 2 * lax.axis_index("i"), 2) if own else g)

    weights = W.reshape(4, 2, 8) if own else np.stack([np.roll(W, n) for n in range(4)])
    assert outcome(jaxcomm.verify(jax.pmap(step, "i"), weights, X.reshape(4, 4, 8))) == verdict


def test_a_sum_that_is_divided_within_a_gradient_is_named(mesh):
    def local(w, x):
        own = lax.psum_scatter(x.T @ x @ w, "data", tiled=True) / lax.psum(1, "data")
        return jnp.tanh(own / 9)

    mapped = shard_map(local, mesh, (P(), P("data")), P("data"))
    report = jaxcomm.verify(jax.grad(lambda w, x: mapped(w, x).sum()), W, X, mesh=mesh)
    assert line_of(report)[1] == "psum_scatter" and "multiplied by 4" in str(report.findings)
