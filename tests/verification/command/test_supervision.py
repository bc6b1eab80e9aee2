"""jaxcomm verify -- COMMAND: what the command sees, and how its run ends."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.command import LIMIT, as_run, environment, jaxcomm, wait_for
from tests.scripts import TRAIN, verify, write_script

slow = pytest.mark.slow


def causes(done):
    return done.code, *(found["cause"] for found in done.findings)


@pytest.mark.slow
def test_a_wrong_program_is_shown_while_the_script_runs_and_is_saved_as_a_case(tmp_path):
    text = """
        @jax.jit
        def step(x):
            return unreduced(x) if x.shape[1] == 1 else doubled(x)

        step(rows()), step(rows()), step(rows()[:, :1])
        give_up = time.monotonic() + 100
        while "found [" not in open(os.environ["SAID"]).read() and time.monotonic() < give_up:
            time.sleep(0.1)
        print("the script goes on")
    """
    options = ("--platform=cpu", "--devices=2", "--json=-", f"--save={tmp_path}/cases")
    command = [sys.executable, "-m", "jaxcomm", "verify", *options, "--", sys.executable]
    with open(said := tmp_path / "said", "w") as errors:
        ended = subprocess.run(
            [*command, write_script(tmp_path, text)],
            env=environment(SAID=said),
            stdout=subprocess.PIPE,
            stderr=errors,
            timeout=LIMIT,
        )
    done = as_run(ended.returncode, ended.stdout, said.read_text())
    assert (causes(done), done.statuses["verify.step"]) == ((1, "missing-reduction"), "fail")
    assert done.text.index("found [wrong values] verify.step") < done.text.index("script goes on")
    assert "at call 3 of the function" in done.text
    assert "case_step.py, which fails by itself too" in done.text
    assert sorted(os.listdir(tmp_path / "cases")) == ["case_step.npz", "case_step.py"]


@slow
def test_a_miscompiled_step_gets_a_verified_workaround(tmp_path):
    text = """
        from tests.verification.data import miscompiled

        @jax.jit
        def step(x):
            return miscompiled(2, unless_replicated=True)(x + 1)

        step(rows())
    """
    done = verify(write_script(tmp_path, text), "--devices", 2)
    assert (causes(done), done.findings[0]["cure"]["verified"]) == ((1, "compiler-bug"), True)


@slow
def test_the_command_keeps_its_site_its_input_its_arguments_and_its_own_devices(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.SITE = 'mine'")
    text = """
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"
        print("seen:", SITE, input(), sys.argv[1:], len(doubled(rows()).sharding.device_set))
    """
    words, env = ("--json", "--", "x y"), {"PYTHONPATH": tmp_path}
    done = verify(write_script(tmp_path, text), words=words, env=env, input="typed\n")
    assert "seen: mine typed ['--json', '--', 'x y'] 3" in done.text
    assert (done.code, len(done.report["devices"])) == (0, 3)


@slow
def test_an_endless_run_ends_after_the_steps_asked_for():
    done = verify(TRAIN, "--devices", 2, "--steps", 7, words=("--steps", 10**9))
    assert (done.code, done.text.count("donated")) == (0, 7)
    assert "after 7 calls of train_step" in done.text


@slow
@pytest.mark.parametrize(
    ("evaluations", "verdict", "said"),
    [(12, (0,), "2 calls of train"), (10**9, (0, "weak-reference"), "200 calls of evaluate")],
)
def test_an_evaluation_is_not_taken_for_the_train_step(tmp_path, evaluations, verdict, said):
    text = f"""
        def evaluate(x): return (x @ x.T).sum()
        def train(x): return x - 1e-3 * jax.grad(evaluate)(x)
        evaluation, step, x = jax.jit(evaluate), jax.jit(train), rows()
        for _ in range({evaluations}): evaluation(x).block_until_ready()
        while True: x = step(x)
    """
    done = verify(write_script(tmp_path, text), "--devices", 2, "--steps", 2)
    assert (causes(done), said in done.text) == (verdict, True), done.text


@slow
def test_each_program_of_one_name_has_its_own_values_kept(tmp_path):
    text = """
        for function in (jax.jit(lambda x: 2 * x), jax.jit(lambda x: -x)):
            for _ in range(7): function(rows())
    """
    (result,) = verify(write_script(tmp_path, text), "--devices", 2).results.values()
    assert {leaf["step"] for leaf in result["values"]} == {1, 2, 3, 4, 5, 8, 9, 10, 11, 12}


@slow
@pytest.mark.parametrize(
    ("text", "verdict", "said"),
    [
        ("doubled(np.ones(2))", (2, "no-program"), "ran no program on several devices"),
        ("doubled(rows()); 1 / 0", (2, "command-failed"), "ZeroDivisionError"),
        ("doubled(rows()); os.abort()", (2, "command-failed"), "SIGABRT"),
        ("unreduced(rows()); sys.exit(3)", (1, "missing-reduction", "command-failed"), "status 3"),
    ],
)
def test_only_a_command_that_ends_well_can_pass(tmp_path, text, verdict, said):
    done = verify(write_script(tmp_path, text), "--devices", 2)
    assert (done.code, *sorted(causes(done)[1:], reverse=True)) == verdict, done.text
    assert said in str(done.findings)


@slow
def test_no_thread_of_ours_is_in_jax_when_python_ends(tmp_path):
    text = """
        import atexit
        from jaxcomm.verification.programs.live import link

        def last():
            link._is_ready = lambda _: os.abort()
            link.hooks._observer.running = ("doubled", [])
            time.sleep(0.6)

        atexit.register(last)
        doubled(rows())
    """
    done = verify(write_script(tmp_path, text), "--devices", 2)
    assert done.code == 0, done.text


@slow
def test_a_program_that_hangs_is_named_and_the_command_is_ended(tmp_path):
    text = """
        @jax.jit
        def stuck(x):
            return jax.pure_callback(lambda x: time.sleep(1000), x, x)

        print("process", os.getpid(), flush=True)
        stuck(rows())
    """
    done = verify(write_script(tmp_path, text), "--devices", 2, "--timeout", 1)
    assert (causes(done), done.statuses) == ((1, "hang"), {"verify.stuck": "fail"})
    assert not psutil.pid_exists(int(done.text.split()[1]))


@slow
def test_a_late_call_that_hangs_is_named_although_a_helper_runs_after_it(tmp_path):
    text = """
        @jax.jit
        def stuck(x, n):
            slow = lax.while_loop(lambda x: (n == 8) & (x[0, 0] < 9), lambda x: x * n / 8, x)
            return x + slow @ jnp.ones((2, 2))

        x = jax.device_put(np.ones((1 << 12, 2), "f4"), rows().sharding)
        for n in range(1, 9):
            result = stuck(x, n)
            doubled(np.ones(2, "f4"))
        result.block_until_ready()
    """
    done = verify(write_script(tmp_path, text), "--devices", 2, "--timeout", 1, "--overhead", 0)
    assert (causes(done), done.statuses["verify.stuck"]) == ((1, "hang"), "fail"), done.text


@slow
def test_a_deadline_ends_it_without_a_verdict(tmp_path):
    done = verify(write_script(tmp_path, "time.sleep(1000)"), "--deadline", 1)
    assert causes(done) == (2, "interrupted")


def test_nothing_of_the_command_outlives_a_supervisor_that_is_killed(tmp_path):
    script = f"setsid sleep 1000 & echo $! >{tmp_path}/new; mv {tmp_path}/new {tmp_path}/pid; wait"
    command = [sys.executable, "-m", "jaxcomm", "verify", "--", "sh", "-c", script]
    with subprocess.Popen(command, env=environment()) as supervisor:
        wait_for((tmp_path / "pid").exists)
        supervisor.send_signal(signal.SIGKILL)
    wait_for(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())), 10)


@slow
def test_a_program_too_large_to_replay_has_its_replicas_compared_and_its_values_kept(tmp_path):
    text = """
        from jaxcomm.device import room

        x = jax.device_put(np.eye(2, 1 << 19, dtype=np.float32), rows().sharding)
        room.free_on_the_host = room.free_in = lambda *_: 1 << 20
        jax.jit(jnp.negative)(x), unreduced(x)
    """
    done = verify(write_script(tmp_path, text), "--devices", 2)
    assert (done.statuses["verify.negative"], done.statuses["verify.unreduced"]) == (
        "error",
        "fail",
    )
    assert "which is 3 MiB too many" in done.text
    assert done.results["verify.negative"]["values"]


@slow
def test_a_function_that_draws_as_it_is_traced_is_not_accused(tmp_path):
    done = verify(
        write_script(tmp_path, "per_device(lambda x: lax.psum(x, 'a') * np.random.rand())(rows())")
    )
    assert causes(done) == (2, "not-replayed"), done.text


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("--", "no-such-program", "x"), "is not a program"),
        (("--", __file__), "is not a program"),
        (("--steps", 0, "--", "python"), "--steps must be 1 or more"),
        (("--steps", 2, __file__), "needs a command after --"),
        (("--json", __file__, "--", "python", __file__), "it is the input"),
    ],
)
def test_bad_usage_gets_one_line(words, said):
    done = jaxcomm("verify", *words)
    assert (done.returncode, done.stderr.count("\n"), said in done.stderr) == (2, 1, True)


@slow
def test_in_pytest_a_wrong_program_fails_each_test_that_runs_it(tmp_path):
    text = """
        def test_right(): doubled(rows())
        def test_wrong(): unreduced(rows())
        def test_wrong_again(): unreduced(rows())
        def test_neither(): pass

        scaled = jax.jit(lambda x, by: per_device(lambda x: by * lax.psum(x.mean(), "a"))(x))
        def test_hidden(): scaled(rows(), 0.0)
        def test_summed(): scaled(rows(), 1.0)
        @__import__("pytest").mark.xfail
        def test_known(): unreduced(rows())
    """
    write_script(tmp_path, text, "test_own")
    options = ("-p", "jaxcomm.pytest_plugin", "--jaxcomm-verify", "-rA")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options],
        env=environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, JAX_PLATFORMS="cpu"),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=LIMIT,
    )
    failed = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("FAILED")]
    names = [f"test_own.py::test_{name}" for name in ("wrong", "wrong_again", "summed")]
    assert failed == names and "[mesh-dependent]" in done.stdout, done.stdout
    assert (done.returncode, "1 xfailed" in done.stdout) == (1, True)
    assert "[missing-reduction]" in done.stdout
    assert "the tests ran 3 functions" in done.stdout
