"""What a report keeps of a leaf shows each kind of change, and no rounding."""

import json
from dataclasses import asdict, replace

import jax.numpy as jnp
import numpy as np
import pytest

from jaxcomm.core import catalog
from jaxcomm.core.report import Report, Result
from jaxcomm.device import sketch
from jaxcomm.reports import compare
from jaxcomm.reports.values import change_of
from tests.cases import run, write_case
from tests.scripts import TRAIN, verify

X = np.random.default_rng(0).standard_normal((300, 100), np.float32)


def with_one_changed(x):
    x = x.copy()
    x[123, 45] += 0.01
    return x


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (np.negative, "has the opposite sign"),
        (lambda x: 0.1 * x, "is 0.1 times what it was"),
        (lambda x: 1.0001 * x, "is 1.0001 times what it was"),
        (lambda x: x[::-1], "its order or its signs differ"),
        (lambda x: np.roll(x, 1), "its order or its signs differ"),
        (with_one_changed, "changed in a few elements"),
        (np.zeros_like, "is all zeros"),
        (lambda x: np.where(x > 3.5, np.nan, x), "NaN or infinite"),
        (np.transpose, "changed its shape from [300, 100] to [100, 300]"),
    ],
)
def test_each_kind_of_change_is_told(change, said):
    assert said in change_of(sketch.kept("x", X, 1e-6), sketch.kept("x", change(X))).how


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("size", [1, 7, 1000, 30_000])
def test_rounding_is_no_change(dtype, size):
    old = X.ravel()[:size].astype(dtype)
    for seed in range(20):
        steps = np.random.default_rng(seed).choice([-1, 1], size)
        new = (old.view(f"u{old.itemsize}") + steps).astype(f"u{old.itemsize}").view(dtype)
        assert change_of(sketch.kept("x", old), sketch.kept("x", new)) is None


def test_integers_must_be_equal():
    old = np.arange(100_000)
    assert change_of(sketch.kept("x", old), sketch.kept("x", old + (old == 777)))


def test_a_leaf_of_any_size_takes_under_700_bytes():
    assert len(json.dumps(asdict(sketch.kept("result[0]", np.tile(X, 30), 1e-6)))) < 700


def test_the_sketch_is_the_same_in_every_release():
    leaf = sketch.kept("x", np.arange(10_000))
    assert (leaf.digest, leaf.sketch[:24]) == ("d22a917a5c58a80c", "QlZhvRNkJr7QKho96/PdvDdk")


def steps(*pairs, settings=None):
    """A report of a script, from the input and the result of each step."""
    values = tuple(
        sketch.kept(name, x, 1e-6, is_input=name == "batch", step=n, order=n)
        for n, pair in enumerate(pairs, 1)
        for name, x in zip(("batch", "loss"), pair, strict=True)
    )
    facts = {"settings": settings} if settings else {}
    result = Result("verify.step", "pass", comparisons={"exact": 1}, values=values, facts=facts)
    return Report(command="verify", verdict="pass", results=(result,))


def test_the_first_step_that_changed_is_named_and_inputs_are_told_from_the_computation():
    old = steps((X, X), (X, X), (X, X))
    for second, said in (((X, -X), "the computation"), ((-X, -X), "its inputs")):
        (found,) = compare.compare(old, steps((X, X), second, (X, 3 * X)), False).findings
        assert (found.cause, found.severity) == ("values-changed", "warn")
        assert found.summary.endswith(f"at step 2, loss has the opposite sign; {said} changed")


def test_a_nan_is_not_an_infinity():
    old, new = (sketch.kept("x", np.float32([1, last])) for last in (-np.inf, np.nan))
    assert change_of(old, new).how.endswith("they are 1 nan, and were 1 -inf")


def kind_of(old, new):
    return compare.compare(old, new, False).changes.results[0].kind


def with_leaves(report, change):
    (result,) = report.results
    return replace(report, results=(replace(result, values=tuple(map(change, result.values))),))


ROUNDED, RATE = np.nextafter(X, np.float32(9)), np.float32(0.1)


@pytest.mark.parametrize(
    ("first", "given", "unkept", "kind"),
    [
        (X, (X, X[::-1]), 9, "changed beyond rounding"),
        (ROUNDED, (X, -X), 9, "changed beyond rounding"),
        (ROUNDED, (RATE, 0.6 * RATE), 0, "changed beyond rounding"),
        (ROUNDED, (X, X + X[::-1] / 10), 9, "values not compared"),
    ],
)
def test_inputs_are_put_down_to_rounding_only_where_it_can_explain_them(first, given, unkept, kind):
    old, new = steps((X, X), (given[0], X)), steps((X, first), (given[1], 2 * X))

    def later(leaf):
        return replace(leaf, order=leaf.order + unkept * (leaf.step > 1))

    assert kind_of(with_leaves(old, later), with_leaves(new, later)) == kind


def test_a_script_that_stops_early_has_changed():
    (found,) = compare.compare(steps((X, X), (X, X)), steps((X, X)), False).findings
    assert "it was called only 1 time, and more often before" in found.summary


@pytest.mark.parametrize(
    ("last", "kind"), [(-X, "changed beyond rounding"), (X[::-1], "values not compared")]
)
def test_one_leaf_of_many_is_not_overlooked_where_its_noise_is_a_guess(last, kind):
    def report(*leaves):
        values = (sketch.kept(str(n), x, 1e-6, measured=False) for n, x in enumerate(leaves))
        (result,) = steps().results
        return replace(steps(), results=(replace(result, values=tuple(values)),))

    assert kind_of(report(*[X] * 6), report(*[X] * 5, last)) == kind


def test_a_command_that_no_longer_fails_has_not_regressed():
    new = steps((X, X))
    old = replace(new, results=(*new.results, Result(catalog.COMMAND, "error")))
    assert compare.compare(old, new, False).verdict == "pass"


def test_the_new_random_bits_are_named_with_the_setting_that_restores_the_old():
    old, new = (
        steps((x, x), settings={"JAX_THREEFRY_PARTITIONABLE": on})
        for x, on in ((X, "0"), (X[::-1], "1"))
    )
    (found,) = compare.compare(old, new, False).findings
    assert found.cure.env == {"JAX_THREEFRY_PARTITIONABLE": "0"}
    assert "JAX 0.5" in found.advice


def test_against_a_report_that_kept_no_values_it_says_that_none_were_compared():
    new = steps((X, X))
    old = replace(new, results=(replace(new.results[0], values=(), digest="1"),))
    report = compare.compare(old, new, False)
    assert report.summary.endswith("the values of 1 result were not compared")
    assert "the old report keeps no values" in report.not_tested[-1]


def test_a_baseline_shows_the_opposite_sign_of_a_case(tmp_path):
    case = write_case(tmp_path, "case")
    (tmp_path / "old.json").write_text(json.dumps(run("verify", case).report))
    write_case(tmp_path, "case", "def fn(x): return x[::-1] * -2")
    done = run("verify", case, "--baseline", tmp_path / "old.json")
    assert (done.code, done.findings[0]["cause"]) == (0, "values-changed")
    assert "result has the opposite sign" in done.text


@pytest.mark.slow
def test_a_baseline_shows_another_learning_rate_and_other_data(tmp_path):
    (tmp_path / "old.json").write_text(json.dumps(verify(TRAIN, "--devices", 2).report))
    options = ("--devices", 2, "--baseline", tmp_path / "old.json")
    for words, said in ((("--rate", 0.099), "the computation"), (("--seed", 1), "its inputs")):
        (found,) = verify(TRAIN, *options, words=words).findings
        assert found["summary"].startswith("verify.train_step: at step 1, result[0]['in']")
        assert found["summary"].endswith(f"; {said} changed")
