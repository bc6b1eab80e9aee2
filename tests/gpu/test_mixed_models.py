"""Boxes with several models of GPU."""

import sys

import pytest

from tests.command import ROOT, around_programs, site
from tests.gpu.machines import emulated, only, uuids

pytestmark = pytest.mark.gpu

ALLOWED = ("--strict", "--allow", "mixed-gpu-models")
ON_BOTH = ("ordinal.train-step", "mixed.groups-agree", "mixed.pipeline", "p2p.pairs")
NO_PIPELINE = "--skip=mixed.pipeline"
MESH = (*only("mixed.mesh"), NO_PIPELINE)
ONE_PROCESS = "One process cannot drive GPUs of different compute capabilities"


def test_the_mix_is_the_only_finding():
    run = emulated("H100,A100").check(*only("shard.data", *ON_BOTH))
    assert (run.code, run.blamed) == (1, [("mixed-gpu-models", [], [])]), run.text
    assert not_passed(run) == {"mixed.mesh": "fail"}
    assert ONE_PROCESS in run.findings[0]["advice"] and "--allow mixed-gpu-models" in run.text
    assert "needs 2 devices of one model" in run.results["shard.data"]["detail"]
    for check in ON_BOTH:
        assert run.results[check]["devices"] == [0, 1]


@pytest.mark.slow
def test_a_mix_that_is_allowed_passes_even_when_strict():
    machine = emulated("A100,A800")
    run, listed = machine.check(*ALLOWED), machine.jaxcomm("inventory", *ALLOWED)
    for each in (run, listed):
        assert (each.code, each.blamed) == (0, [("mixed-gpu-models", [], [])]), each.text
        assert each.findings[0]["allowed"]
    assert not_passed(run) == {"mixed.mesh": "warn"}
    assert ONE_PROCESS not in run.findings[0]["advice"]
    for check in ON_BOTH:
        assert run.results[check]["devices"] == [0, 1]
    assert machine.jaxcomm("inventory", "--strict").code == 1
    failing = emulated("A100,A800", options=["--nvml=TotalEccErrors 1 1 0=3"])
    assert failing.jaxcomm("inventory", *ALLOWED).code == 1


def not_passed(run):
    return {check: each for check, each in run.statuses.items() if each not in ("pass", "skip")}


def test_checks_run_within_the_groups_and_each_gets_its_mask():
    chosen = only("shard.data", "copy.pairs", "reshard.*", "pipeline.1f1b")
    run = emulated("A100,H100,A100", options=["--compute-mode=exclusive"]).check(
        "--level", "full", *chosen, env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    )
    assert (run.code, run.blamed) == (1, [("mixed-gpu-models", [], [])]), run.text
    assert [check for check, status in run.statuses.items() if status != "pass"] == ["mixed.mesh"]
    assert run.results["shard.data"]["devices"] == [0, 2]
    assert run.results["copy.pairs"]["devices"] == [0, 1, 2]
    for check in ("mixed.pipeline", "pipeline.1f1b"):
        assert run.results[check]["facts"]["stages"] == [[0, 2], [1]]
    first, second, third = uuids(run)
    for line in (
        "programs on single devices, with a process for each compute capability: works",
        "one sharded program over all devices: fails",
        'cannot run it on device CUDA:1 of type "NVIDIA H100 80GB HBM3"',
        f"CUDA_VISIBLE_DEVICES={first},{third}\n",
        f"CUDA_VISIBLE_DEVICES={second}\n",
    ):
        assert line in run.text


@pytest.mark.any_jax
def test_groups_in_processes_of_their_own_are_compared_with_each_other(tmp_path):
    machine = emulated("H100,A100")
    run = machine.check(*only("mixed.groups-agree"), "--skip", "mixed.pipeline", "--logs", tmp_path)
    assert "mixed.pipeline" not in run.results
    events = next(tmp_path.glob("*/events.jsonl")).read_text()
    assert events.count('one model against another", "method"') == 2


@pytest.mark.parametrize("refusal", ["time.sleep(999)", "os.abort()"])
def test_a_refusal_by_a_hang_or_an_abort_is_the_same_finding(tmp_path, refusal):
    words = "executable is built for device CUDA:0; cannot run it on device CUDA:1"
    older_xla = f"""
        import os, time

        def around(execute, devices):
            if len(devices) > 1:
                print({words!r} if "sleep" in {refusal!r} else "")
                {refusal}
            return execute()
    """
    options = (*MESH, "--allow-mixed", "--timeout", 200)
    run = emulated("A100,A800").check(*options, env=around_programs(tmp_path, older_xla))
    assert (run.code, run.blamed) == (0, [("mixed-gpu-models", [], [])]), run.text


def test_the_real_launch_decides(tmp_path):
    other_names = """
        import jax
        jax.Device.device_kind = property(lambda device: f"model {device.id}")
    """
    run = emulated("A100,A100").check(
        *only("shard.data"), NO_PIPELINE, env=site(tmp_path, other_names)
    )
    assert (run.code, run.findings, run.results["shard.data"]["devices"]) == (0, [], [0, 1])
    assert run.statuses["mixed.mesh"] == "pass"


def test_allow_mixed_does_not_excuse_a_bad_card():
    run = emulated("A100,A800", "matmul-flip:1").check(*MESH, *ALLOWED)
    assert run.code == 1
    assert sorted(run.blamed) == [("mixed-gpu-models", [], []), ("wrong-result", [1], [])]


@pytest.mark.parametrize("skipped", [[], ["--skip=p2p.*"]])
@pytest.mark.slow
def test_allow_mixed_does_not_excuse_a_hung_link(tmp_path, skipped):
    # Where XLA takes the two models in one mesh, the link is all that can hang it.
    other_names = """
        import jax
        jax.Device.device_kind = property(lambda device: f"model {device.id}")
    """
    machine = emulated("A100,A100" if skipped else "A100,A800", "nccl-hang:0,1")
    options = (*MESH, *skipped, "--timeout=2")
    env = site(tmp_path, other_names) if skipped else None
    run = machine.check(*options, "--allow-mixed", "--no-diagnose", env=env)
    failures = {found["cause"] for found in run.findings if found["severity"] == "fail"}
    assert (run.code, failures) == (1, {"hang"}), run.text


def test_another_capability_is_no_control_for_wrong_code():
    machine = emulated("H100,H100,A100", "matmul-flip:0", "matmul-flip:1")
    run = machine.check(*only("ordinal.executable"))
    assert (run.code, run.blamed) == (1, [("wrong-result", [], [])]), run.text
    assert run.findings[0]["suspects"] == [0, 1]


def test_a_card_that_jax_cannot_use_is_in_no_mask():
    run = emulated("A100,A100,A800", "no-context:0").check(*MESH)
    (advice,) = [f["advice"] for f in run.findings if f["cause"] == "mixed-gpu-models"]
    assert [uuid in advice for uuid in uuids(run)] == [False, True, True]


def test_verify_lists_the_groups():
    run = emulated("A100,A800").jaxcomm("verify", ROOT / "tests/samples/case.py")
    assert (run.code, run.blamed) == (1, [("mixed-gpu-models", [], [])])
    masks = [line for line in run.findings[0]["advice"].splitlines() if line.startswith("CUDA_")]
    assert masks == [f"CUDA_VISIBLE_DEVICES={uuid}" for uuid in uuids(run)]


def test_a_sweep_runs_within_the_largest_group():
    run = emulated("H100,A100,A100").jaxcomm("sweep", "--cases", 3, "--no-regressions")
    assert (run.code, set(run.statuses.values())) == (0, {"pass"}), run.text
    assert [device["ordinal"] for device in run.report["devices"]] == [1, 2]
    assert "Left out: GPU 0 (NVIDIA H100" in run.text


def test_a_warm_cache_serves_a_mixed_node(tmp_path):
    words = f"--only ordinal.executable --skip 'mixed.*' --cache {tmp_path} --summary"
    command = f"{sys.executable} -m jaxcomm check {words}"
    done = emulated("A100,A800").execute("sh", "-c", f"{command} && {command}")
    assert (done.returncode, done.stdout.count("cached programs")) == (0, 1), done.stderr
