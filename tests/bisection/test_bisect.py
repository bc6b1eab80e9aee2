"""jaxcomm bisect, with the real uv on a folder of made-up releases."""

import pytest

from tests.cases import UNREDUCED, run, write_case
from tests.command import as_run, jaxcomm
from tests.scripts import write_script
from tests.stand_ins.releases import index_in

_CASE = """
    release = int(os.environ["RELEASE"][2:])
    assert release != 5, "this release cannot run it"
    os.environ["WRONG"] = "1" * (release >= int(os.environ["BROKEN_IN"]))
"""


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return index_in(tmp_path_factory.mktemp("index"))


@pytest.fixture
def bisect(index, tmp_path):
    def bisect(good, bad, broken_in, text=UNREDUCED + _CASE):
        options = ("--good", good, "--bad", bad, write_case(tmp_path, "case", text))
        return run("bisect", *options, env={**index, "BROKEN_IN": broken_in}, cwd=tmp_path)

    return bisect


@pytest.mark.slow
def test_it_names_the_first_bad_release(bisect):
    done = bisect("9.1", "9.8", broken_in=3)
    assert (done.code, done.report["bisection"]["first_bad"]) == (1, "9.3")
    assert "JAX 9.3 is the first bad release; 9.2 is the last good one" in done.text
    assert "jax.9.7" not in done.statuses


@pytest.mark.slow
def test_releases_that_do_not_install_or_run_are_skipped_and_stay_candidates(bisect):
    done = bisect("9.3", "9.6", broken_in=5)
    assert done.report["bisection"] == {
        "last_good": "9.3",
        "first_bad": None,
        "candidates": ["9.4", "9.5", "9.6"],
    }
    assert "does not install" in done.results["jax.9.4"]["detail"]
    assert "cannot run it" in done.results["jax.9.5"]["detail"]


@pytest.mark.slow
def test_an_end_that_is_not_what_it_is_said_to_be_gives_no_verdict(bisect):
    done = bisect("9.1", "9.2", broken_in=3)
    assert (done.code, done.report["summary"]) == (2, "--bad 9.2: the case is right there")


@pytest.mark.slow
def test_it_finds_the_release_on_which_one_device_misses_the_expected_result(bisect):
    text = """
        import os
        expected = fn
        fn = lambda x: expected(x) + (os.environ["RELEASE"] >= "9.2")
    """
    done = bisect("9.1", "9.2", 0, text)
    assert (done.code, done.report["bisection"]["first_bad"]) == (1, "9.2")
    assert done.findings[0]["cause"] == "unexpected-result"


@pytest.mark.slow
def test_it_finds_the_release_on_which_the_values_of_a_script_changed(index, tmp_path):
    text = "jax.jit(lambda x: -x if os.environ['RELEASE'] >= '9.3' else x + 0)(rows())"
    options = ("--good", "9.1", "--bad", "9.3", "--devices", 2, "--json", "-")
    done = jaxcomm(
        "bisect", *options, "--", "python", write_script(tmp_path, text), env=index, cwd=tmp_path
    )
    done = as_run(done.returncode, done.stdout, done.stderr)
    assert done.statuses == {"jax.9.1": "pass", "jax.9.2": "pass", "jax.9.3": "fail"}, done.text
    assert (done.code, done.findings[0]["cause"]) == (1, "values-changed")


def test_a_version_that_is_none_gets_one_line():
    done = jaxcomm("bisect", "--good", "old", "--bad", "0.8.2", __file__)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("doubled(rows())\nassert release != 6\n{}[0] if release > 6 else 0", "runtime-error"),
        (
            "def f(x): return jnp.sort(jnp.tile(x, (1, 80_000 if release > 6 else 2))).max()\n"
            "jax.jit(f)(rows())",
            "memory-grew",
        ),
    ],
)
def test_it_finds_where_a_script_begins_to_raise_or_to_need_more(index, tmp_path, text, cause):
    script = write_script(tmp_path, f"release = int(os.environ['RELEASE'][2:])\n{text}")
    options = ("--good", "9.5", "--bad", "9.7", "--devices", 2, "--json", "-")
    done = jaxcomm("bisect", *options, "--", "python", script, env=index, cwd=tmp_path)
    done = as_run(done.returncode, done.stdout, done.stderr.replace("Traceback (most", "Its"))
    assert (done.code, [found["cause"] for found in done.findings]) == (1, [cause]), done.text
    # A release that raises something else is skipped.
    assert done.report["bisection"]["candidates"] == ["9.6", "9.7"][cause == "memory-grew" :]
