"""Experiments after a failure: isolation, cures, the soak and the logs."""

import json
import os
import signal

import pytest

from tests.command import Background, around_programs, check, site, wait_for

SMALL = ("--only", "collective.all-reduce", "--only", "copy.pairs")


def planted(*faults):
    return [f"--inject={fault}" for fault in faults]


@pytest.mark.slow
def test_a_hung_link_gets_its_verified_cure():
    fault = "hang,link=1-2,unless=NCCL_P2P_DISABLE=1"
    run = check("--devices", 4, "--timeout", 1.5, *SMALL, *planted(fault))
    assert (run.code, run.blamed) == (1, [("hang", [], [[1, 2]])])
    cure = run.findings[0]["cure"]
    assert (cure["env"], cure["verified"]) == ({"NCCL_P2P_DISABLE": "1"}, True)
    assert run.text.index("found [hang] link 1-2") < run.text.index("looking for a cure")
    assert "export NCCL_P2P_DISABLE=1" in run.text
    failed = {check_id for check_id, status in run.statuses.items() if status == "fail"}
    assert set(run.findings[0]["checks"]) == failed


@pytest.mark.slow
def test_a_cure_for_nccl_lists_the_copies_that_stay_broken(tmp_path):
    bad_copies = """
        import jax

        def put(x, target, original=jax.device_put):
            if isinstance(x, jax.Array) and hasattr(target, "device_set"):
                x = x * 0 if {d.id for d in x.devices() | target.device_set} == {0, 1} else x
            return original(x, target)

        jax.device_put = put
    """
    fault = "zeros,link=0-1,unless=NCCL_P2P_DISABLE=1"
    run = check("--devices", 3, *SMALL, *planted(fault), env=site(tmp_path, bad_copies))
    cure = run.findings[0]["cure"]
    assert (run.code, cure["verified"], cure["still_broken"]) == (1, True, ["copy.pairs"])
    assert "device_put ignores NCCL's settings" in run.text


def test_an_xla_flag_of_the_users_can_be_the_cause(tmp_path):
    bug = """
        import os

        def around(execute, devices):
            is_set = "--xla_gpu_autotune_level=1" in os.environ["XLA_FLAGS"]
            return spoiled(execute(), devices[0]) if is_set and len(devices) > 1 else execute()
    """
    harmless = "--xla_cpu_enable_fast_math=false"
    env = {**around_programs(tmp_path, bug), "XLA_FLAGS": f"{harmless} --xla_gpu_autotune_level=1"}
    run = check("--devices", 2, "--only", "collective.permute", env=env)
    cure = {"env": {"XLA_FLAGS": harmless}, "unset": [], "verified": True, "still_broken": []}
    assert (run.code, run.findings[0]["cure"]) == (1, cure | {"change": None})


def test_no_diagnose_runs_no_experiment():
    run = check("--devices", 3, "--only", "*.permute", "--no-diagnose", *planted("nan,link=0-1"))
    assert (run.blamed, run.findings[0]["suspects"]) == ([("wrong-result", [], [])], [0, 1, 2])
    assert "diagnosing" not in run.text and "cure" not in run.text


@pytest.mark.slow
def test_diagnosis_respects_the_deadline_and_keeps_the_failure(tmp_path):
    # The check itself gives wrong values; the experiments on single devices then hang.
    trap = """
        import time

        def around(execute, devices):
            return spoiled(execute(), 0) if len(devices) > 1 else time.sleep(999)
    """
    options = ("--devices", 3, "--only", "*.permute", "--timeout", 500, "--deadline", 8)
    run = check(*options, env=around_programs(tmp_path, trap))
    assert (run.code, [f["cause"] for f in run.findings]) == (1, ["wrong-result", "interrupted"])


@pytest.mark.slow
def test_a_soak_catches_a_rare_fault_and_counts_its_tries(tmp_path):
    rare = f"""
        import os

        def around(execute, devices):
            if devices == [1]:
                with open({str(tmp_path / "count")!r}, "a") as file:
                    file.write(".")
                    if file.tell() == 5:
                        return spoiled(execute(), 1)
            return execute()
    """
    options = ("--devices", 2, "--only", "ordinal.executable", "--soak", "3s")
    run = check(*options, env=around_programs(tmp_path, rare))
    result = run.results["ordinal.executable"]
    assert (run.code, run.blamed) == (1, [("wrong-result", [1], [])])
    assert result["failures"] == 1 and result["tries"] > 5
    assert "it is intermittent" in run.text and run.findings[0]["cure"] is None
    assert "--seed 4" in run.findings[0]["rerun"]


def test_logs_keep_every_ranks_log_stack_and_events(tmp_path):
    options = ("--devices", 2, "--only", "p2p.*", "--timeout", 1, "--no-diagnose")
    run = check(*options, "--logs", tmp_path / "new", *planted("hang,device=1"))
    assert "rank 1 (device 1) never arrived" in run.text
    assert "rank 0 (device 0) is a victim" in run.text
    (folder,) = (tmp_path / "new").iterdir()
    assert "in disturb" in next(folder.glob("*p2p.pairs-rank1.stack")).read_text()
    entries = [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]
    (_, last_phase), (_, ending) = entries[-2]["phases"][-2:]
    assert (last_phase.startswith("wait for the other ranks"), ending) == (True, "hang")
    assert json.loads((folder / "report.json").read_text())["verdict"] == "fail"


@pytest.mark.parametrize(
    ("number", "cause", "words"),
    [(signal.SIGSTOP, "hang", "was stopped"), (signal.SIGKILL, "crash", "died")],
)
@pytest.mark.slow
def test_a_rank_that_is_stopped_or_killed_from_outside_is_found(tmp_path, number, cause, words):
    pausing = f"""
        import os, time

        def pause():
            import jax
            from jaxcomm.device import payloads

            def large_words(*_):
                if jax.process_index() == 1:
                    os.symlink(str(os.getpid()), {str(tmp_path / "pid")!r})
                    time.sleep(999)
                return 1024

            payloads.large_words = large_words

        os.register_at_fork(after_in_child=pause)
    """
    options = ("--devices", 2, "--only", "p2p.*", "--timeout", 1)
    with Background(*options, env=site(tmp_path, pausing)) as job:
        wait_for((tmp_path / "pid").is_symlink)
        os.kill(int(os.readlink(tmp_path / "pid")), number)
        run = job.finish()
    assert (run.code, run.blamed) == (1, [(cause, [], [])])
    assert f"rank 1 (device 1) {words}" in run.text


def test_a_remedy_that_turns_a_crash_into_wrong_values_is_warned_of():
    faults = planted("crash,link=1-2,unless=NCCL_P2P_DISABLE=1", "bitflip,link=1-2")
    run = check("--devices", 3, "--only", "copy.pairs", *faults)
    assert run.findings[0]["cure"] is None
    assert "Beware: export NCCL_P2P_DISABLE=1 ends the crash, but values are then wrong" in run.text
