"""When a release of JAX breaks jaxcomm, that is never taken for a result."""

import subprocess
import sys

import pytest

from tests.cases import write_case
from tests.command import LIMIT, THOROUGH, as_run, environment
from tests.scripts import verify, write_script
from tests.stand_ins.renamed_jax import python_with_renamed

pytestmark = pytest.mark.slow

USUAL = ("--platform", "cpu", "--devices", 2, "--json", "-")
MISCOMPILED = """
    from tests.verification.data import miscompiled

    def fn(x):
        return miscompiled(2)(x + 1)
"""


def run(python, *words, cwd=None):
    command = [python, "-m", *map(str, words)]
    done = subprocess.run(
        command, env=environment(**THOROUGH), capture_output=True, text=True, timeout=LIMIT, cwd=cwd
    )
    return as_run(done.returncode, done.stdout, done.stderr)


def causes(done):
    return done.code, {found["cause"] for found in done.findings}


@pytest.mark.parametrize(
    ("name", "of_a_case"),
    [("get_bind_params", (2, {"unsupported-jax"})), ("trace_state_clean", (1, {"compiler-bug"}))],
)
def test_a_renamed_function_costs_only_the_verdicts_that_need_it(tmp_path, name, of_a_case):
    python = python_with_renamed(tmp_path / "later", name)
    done = run(python, "jaxcomm.test_install", *USUAL)
    assert (done.code, done.findings) == (0, []), done.text

    case = write_case(tmp_path, "miscompiled", MISCOMPILED)
    done = run(python, "jaxcomm", "verify", *USUAL, "--no-diagnose", case)
    assert causes(done) == of_a_case, done.text

    script = write_script(tmp_path, MISCOMPILED + "\n    print('sum', jax.jit(fn)(rows()).sum())")
    done = run(python, "jaxcomm", "verify", *USUAL, "--", python, script)
    assert causes(done) == (2, {"unsupported-jax"}), done.text
    assert "sum 72.0" in done.text and name in done.findings[0]["summary"]

    sides = ("--old", sys.executable, "--new", python, "--cases", 0)
    healthy = write_script(tmp_path, "doubled(rows())", "healthy")
    done = run(
        sys.executable, "jaxcomm", "gate", *USUAL, *sides, "--", "python", healthy, cwd=tmp_path
    )
    assert (causes(done), done.report["decision"]) == ((2, {"unsupported-jax"}), None), done.text


def test_a_lost_patch_costs_only_its_feature(tmp_path):
    python, lost = python_with_renamed(tmp_path / "later", "while_p"), "host.self-test.while"
    verifying = (python, "jaxcomm", "verify", *USUAL)
    done = run(*verifying, "--", python, write_script(tmp_path, "unreduced(rows())"))
    assert causes(done) == (1, {"missing-reduction", "unsupported-jax"}), done.text
    assert f"--allow unsupported-jax:{lost}" in done.text
    healthy = write_script(tmp_path, "doubled(rows())")
    done = run(*verifying, "--allow", f"unsupported-jax:{lost}", "--", python, healthy)
    assert (done.code, done.statuses["verify.doubled"]) == (0, "pass"), done.text


def test_pytest_does_not_pass_on_a_jax_that_fails_the_self_test(tmp_path):
    python = python_with_renamed(tmp_path / "later", "trace_state_clean")
    write_script(tmp_path, "def test_wrong(): unreduced(rows())", "test_own")
    options = ("-p", "jaxcomm.pytest_plugin", "--jaxcomm-verify", "--jaxcomm-allow=unsupported-jax")
    done = subprocess.run(
        [python, "-m", "pytest", *options, "test_own.py"],
        env=environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, JAX_PLATFORMS="cpu", **THOROUGH),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=LIMIT,
    )
    assert (done.returncode, "no verdict: " in done.stdout) == (1, True), done.stdout


def test_a_failure_of_ours_is_named_and_the_script_gets_its_results(tmp_path):
    text = """
        from jaxcomm.device.compat import internals

        doubled(rows())
        del internals.scan_counts  # which the self-test has no reason to miss

        def summed(x):
            return lax.scan(lambda total, row: (total + jnp.sin(row), ()), x[0], x)[0]

        print("got", jax.jit(summed, donate_argnums=0)(rows()).shape)
    """
    done = verify(write_script(tmp_path, text), "--devices", 2)
    assert causes(done) == (2, {"internal-error"}), done.text
    assert done.statuses == {"verify.doubled": "pass", "verify.summed": "error"}
    assert "got (2,)" in done.text and "scan_counts" in done.findings[0]["summary"]
