"""Workers that hang, stop, die or flood, and runs that are ended early."""

import os
import re
import signal
import time

import psutil
import pytest

from tests.command import Background, around_programs, check, site, wait_for

LATER = ("--only", "ordinal.executable", "--only", "collective.[ap]*e", "--only", "copy.*")


def once(folder, action, supervisor=""):
    """The first worker to run a program on several devices does `action`."""
    source = f"""
        import os, signal, subprocess, time

        def around(execute, devices):
            if len(devices) > 1:
                try:
                    os.symlink(str(os.getpid()), {str(folder / "pid")!r})
                except FileExistsError:
                    return execute()
                print("famous last words")
                {action}
            return execute()
    """
    # The supervisor would wait two minutes for the fault to come back.
    return around_programs(
        folder, source, "from jaxcomm.diagnosis import probes; probes.MOST_ROUNDS = 4" + supervisor
    )


@pytest.mark.parametrize(
    ("action", "cause", "words", "has_stack"),
    [
        ("time.sleep(999)", "hang", "made no progress for 2 s", True),
        ("os.kill(os.getpid(), signal.SIGSTOP); time.sleep(999)", "hang", "was stopped", True),
        ("os.abort()", "crash", "died of SIGABRT", True),
        ("os.kill(os.getpid(), signal.SIGKILL)", "crash", "was killed by SIGKILL", False),
        ("os._exit(0)", "crash", "exited with status 0", False),
        ("while True: os.write(1, b'x' * 65536)", "output-flood", "more than 64 MiB", True),
        ("while True: print('busy'); time.sleep(0.01)", "hang", "made no progress", True),
    ],
)
def test_a_broken_worker_fails_its_check_and_no_other(tmp_path, action, cause, words, has_stack):
    run = check("--devices", 3, "--timeout", 2, *LATER, env=once(tmp_path, action))
    assert (run.code, run.blamed) == (1, [(cause, [], [])])
    (failed,) = [result for result in run.results.values() if result["status"] != "pass"]
    (breakdown,) = failed["breakdowns"]
    assert failed["status"] == "fail" and words in failed["detail"]
    assert breakdown["phase"]["name"].startswith("run ")
    assert "famous last words" in breakdown["log"] and len(breakdown["log"]) < 40_000
    assert ("in around" in breakdown["stack"]) == has_stack == ("in around" in run.text)


@pytest.mark.parametrize(("kind", "device"), [("hang", 0), ("crash", 2)])
@pytest.mark.slow
def test_checks_go_on_without_a_device_that_stalls(kind, device):
    run = check("--devices", 3, "--timeout", 2, *LATER, "--inject", f"{kind},device={device}")
    assert (run.code, run.blamed) == (1, [(kind, [device], [])])
    result = run.results["collective.permute"]
    assert result["status"] == "warn"
    assert result["devices"] == sorted({0, 1, 2} - {device})
    assert f"not run on device {device}" in result["detail"]


@pytest.mark.slow
def test_an_import_that_hangs_is_named_with_its_stack(tmp_path):
    (tmp_path / "jax.py").write_text("import time\ntime.sleep(999)")
    run = check("--timeout", 0.4, env={"PYTHONPATH": tmp_path})
    assert (run.code, run.blamed) == (1, [("hang", [], [])])
    assert "in phase 'import jax'" in run.text and 'jax.py", line 2' in run.text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_run_and_keeps_its_results(tmp_path, number):
    stuck = once(tmp_path, "time.sleep(1); os.mkdir(__file__ + '.stuck'); time.sleep(999)")
    with Background("--devices", 2, "--timeout", 500, *LATER, env=stuck) as job:
        wait_for((tmp_path / "sitecustomize.py.stuck").exists)
        job.process.send_signal(number)
        job.process.wait(3)
        run = job.finish()
        assert not job.processes()
    assert (run.code, run.blamed) == (2, [("interrupted", [], [])])
    assert run.statuses["ordinal.executable"] == "pass"
    assert number.name in run.text


def test_the_deadline_ends_even_a_start_that_hangs(tmp_path):
    started = time.monotonic()
    run = check("--deadline", 1, env=site(tmp_path, "import time; time.sleep(999)"))
    assert time.monotonic() - started < 1 + 3
    assert (run.code, run.blamed) == (2, [("interrupted", [], [])])


@pytest.mark.parametrize("stopped", [False, True])
def test_nothing_outlives_a_killed_supervisor(tmp_path, stopped):
    escape = "subprocess.Popen(['sleep', '999'], start_new_session=True); time.sleep(999)"
    with Background("--devices", 2, "--timeout", 500, *LATER, env=once(tmp_path, escape)) as job:
        wait_for(lambda: any(process.info["name"] == "sleep" for process in job.processes()))
        if stopped:
            for process in psutil.Process(job.process.pid).children(recursive=True):
                process.suspend()
        job.process.kill()
        wait_for(lambda: not job.processes(), seconds=5)


def test_the_run_outlasts_the_loss_of_its_fork_server(tmp_path):
    # With one core no other check runs meanwhile, and so none is lost along with the server.
    env = once(tmp_path, "time.sleep(999)", "; import os; os.sched_getaffinity = lambda _: {0}")
    with Background("--devices", 3, *LATER, env=env) as job:
        worker = psutil.Process(int(os.readlink(wait_for(lambda: _link(tmp_path / "pid")))))
        worker.parent().kill()
        run = job.finish()
    assert (run.code, run.blamed) == (1, [("crash", [], [])])
    assert run.statuses["copy.pairs"] == "pass"


def _link(path):
    return path if path.is_symlink() else None


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ("while time.monotonic() < start + 4: pass", None),
        ("while True: pass", "made no progress for [67] s"),
        ("time.sleep(999)", "made no progress for [2-5] s"),
    ],
    ids=["busy", "busy for ever", "idle"],
)
@pytest.mark.slow
def test_a_compilation_gets_longer_while_it_is_busy(tmp_path, action, words):
    sooner = "from jaxcomm.engine import watch; watch._PATIENCE['compile'] = (1, 3)"
    slow_compiler = f"""
        import time, jax

        def compile(self, *arguments, original=jax.stages.Lowered.compile):
            start = time.monotonic()
            {action}
            jax.stages.Lowered.compile = original
            return original(self, *arguments)

        jax.stages.Lowered.compile = compile
    """
    options = ("--devices", 1, "--only", "ordinal.executable", "--no-diagnose")
    run = check(*options, "--timeout", 2, env=site(tmp_path, slow_compiler, sooner))
    assert run.blamed == ([("hang", [], [])] if words else []), run.text
    assert not words or re.search(f"'compile .*{words}", run.text)


def test_a_worker_that_runs_out_of_file_descriptors_accuses_nobody(tmp_path):
    leaking = """
        def around(execute, devices):
            raise OSError(24, "Too many open files")
    """
    run = check("--only", "collective.permute", env=around_programs(tmp_path, leaking))
    assert (run.code, run.blamed) == (2, [("open-file-limit", [], [])]), run.text
