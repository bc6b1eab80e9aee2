"""jaxcomm bisect, with the real uv on a folder of made-up releases."""

import sysconfig
import zipfile

import pytest

from tests.cases import UNREDUCED, run, write_case
from tests.command import jaxcomm

# A made-up release leads to the real JAX of the tests, and gives it another number.
_STARTUP = (
    "import os, site, sys; site.addsitedir({packages!r}); os.environ['RELEASE'] = {version!r}; "
    "any(word.endswith('boot.py') for word in sys.orig_argv) "
    "and setattr(__import__('jax'), '__version__', {version!r})\n"
)
_CASE = """
    release = int(os.environ["RELEASE"][2:])
    assert release != 5, "this release cannot run it"
    os.environ["WRONG"] = "1" * (release >= int(os.environ["BROKEN_IN"]))
"""


@pytest.fixture(scope="module")
def bisect(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bisect")
    for version in (f"9.{minor}" for minor in range(1, 9)):
        needs = "Requires-Dist: absent\n" * (version == "9.4")
        with zipfile.ZipFile(folder / f"jax-{version}-py3-none-any.whl", "w") as wheel:
            info = f"jax-{version}.dist-info"
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: jax\nVersion: {version}\n{needs}"
            )
            wheel.writestr(
                f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
            )
            wheel.writestr(f"{info}/RECORD", "")
            wheel.writestr(
                "release.pth",
                _STARTUP.format(packages=sysconfig.get_path("purelib"), version=version),
            )
    case = write_case(folder, "case", UNREDUCED + _CASE)
    (folder / "uv.toml").write_text(f"no-index = true\nfind-links = ['{folder}']\n")
    env = {"UV_CONFIG_FILE": folder / "uv.toml", "UV_OFFLINE": 1, "UV_CACHE_DIR": folder / "uv"}

    def bisect(good, bad, broken_in):
        options = ("--good", good, "--bad", bad, "--cache", folder / "environments")
        return run("bisect", *options, case, env={**env, "BROKEN_IN": broken_in})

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


def test_a_version_that_is_none_gets_one_line():
    done = jaxcomm("bisect", "--good", "old", "--bad", "0.8.2", __file__)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
