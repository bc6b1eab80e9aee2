"""Tests that serve real and emulated GPUs alike."""

import pytest

from tests.command import FULL_SIZE, THOROUGH, site
from tests.gpu.machines import Machine, at_most, healthy, only, real_uuids, uuids

pytestmark = pytest.mark.gpu

BETWEEN_PROCESSES = ("p2p.pairs", "reshard.send", "pipeline.1f1b")


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.any_jax)])
def test_the_main_job_passes(count):
    run = healthy(count, "--compute-mode=exclusive").check(env=THOROUGH)
    assert (run.code, run.report["platform"], len(run.report["devices"])) == (0, "gpu", count), (
        run.text
    )
    assert run.findings == [] or real_uuids()
    assert set(run.results["ordinal.train-step"]["comparisons"]) == {"exact", "calibrated"}
    assert "No GPU was tested" not in run.text
    assert ("No link between GPUs was tested" in run.text) == (count == 1)
    for name in BETWEEN_PROCESSES if count > 1 else ["p2p.one-gpu"]:
        result = run.results[name]
        assert (result["status"], result["facts"]["transport"]) == ("pass", "CuPy NCCL")
        assert result["devices"] == list(range(count))
    if count > 1:
        assert run.results["p2p.pairs"]["facts"]["nccl paths"]
        assert run.statuses["collective.large-all-reduce"] == "pass"


@pytest.mark.slow
def test_the_full_level_passes():
    count = at_most(2)
    machine = healthy(count)
    # On emulated GPUs these two are slow, and other tests run them.
    elsewhere = ["--skip=ordinal.kernels", "--skip=pipeline.processes"] * bool(machine.emulator)
    run = machine.check("--level", "full", "--expect-gpus", count, *elsewhere, env=FULL_SIZE)
    assert run.code == 0, run.text
    skipped = {check for check, status in run.statuses.items() if status == "skip"}
    assert count == 1 or all(
        "this run has 2" in run.results[c]["detail"] for c in skipped - {"host.gpus"}
    )


def test_the_inventory_agrees_with_jax_and_nvidia_smi():
    machine = healthy(1)
    checked, listed = machine.check(*only("host.*")), machine.jaxcomm("inventory")
    ((device,), (gpu,)) = checked.report["devices"], listed.report["gpus"]
    assert checked.report["driver"]["cuda_works"]
    assert (device["uuid"], device["capability"]) == (gpu["uuid"], gpu["capability"])
    assert gpu["uuid"] in machine.execute("nvidia-smi", "-L").stdout


def test_one_gpu_too_few_fails():
    run = healthy(1).check("--expect-gpus", 2, *only("ordinal.executable"))
    assert (run.code, run.findings[0]["cause"]) == (1, "missing-gpu")


@pytest.mark.parametrize("count", [1, 2])
def test_a_flipped_bit_names_its_gpu(count):
    run = healthy(count).check(*only("ordinal.executable"), f"--inject=bitflip,device={count - 1}")
    assert (run.code, run.findings[0]["devices"]) == (1, [count - 1])


def test_a_bad_link_is_named():
    run = healthy(2).check(*only("copy.*"), "--inject", "zeros,link=0-1")
    assert (run.code, run.findings[0]["links"]) == (1, [[0, 1]])


@pytest.mark.any_jax
def test_two_ranks_share_one_gpu_although_the_user_insists_on_nvls():
    run = healthy(1).check("--level", "full", *only("p2p.*"), env={"NCCL_NVLS_ENABLE": 1})
    assert (run.code, run.statuses["p2p.one-gpu"]) == (0, "pass"), run.text
    facts = run.results["p2p.one-gpu"]["facts"]
    assert (facts["route"] == "two ranks on one GPU") == (facts["nccl"] >= 23000)


def test_nccl_conf_cannot_bring_back_what_workers_drop(tmp_path):
    """With NVIDIA's own NCCL, which needs no GPU for this."""
    healthy(1)
    settings = "NCCL_COMM_ID=127.0.0.1:1\nNCCL_COMM_BLOCKING=0\nNCCL_ALGO=Ring\n"
    (tmp_path / "nccl.conf").write_text(settings)
    script = """if True:
        import ctypes
        from jaxcomm.device import world
        world.choose_network(None)
        from cupy.cuda import nccl
        nccl.groupStart(), nccl.groupEnd()
        getenv = ctypes.CDLL(None).getenv
        print([bool(getenv(b"NCCL_" + name)) for name in (b"COMM_ID", b"COMM_BLOCKING", b"ALGO")])
    """
    done = Machine().python(
        "-c", script, env={"NCCL_CONF_FILE": tmp_path / "nccl.conf", "LD_AUDIT": ""}
    )
    assert "[False, False, True]" in done.stdout, done.stderr


def test_without_cupy_there_is_an_install_line_and_no_other_transport(tmp_path):
    (tmp_path / "cupy.py").write_text("raise ModuleNotFoundError(\"No module named 'cupy'\")")
    run = healthy(1).check(*only("p2p.*"), env={"PYTHONPATH": tmp_path})
    assert (run.code, run.findings[0]["cause"]) == (1, "nccl-missing")
    assert "pip install -U 'cupy-cuda12x>=13.6'" in run.text and "gloo" not in run.text


@pytest.mark.any_jax
def test_bandwidth_is_measured_on_all_three_paths():
    run = healthy(2).jaxcomm("bandwidth", "-e", "64K", "-n", 3)
    assert run.code == 0, run.text
    paths = {row["path"] for row in run.report["measurements"]}
    assert paths == {"device_put", "XLA", "CuPy NCCL"}


@pytest.mark.any_jax
def test_a_mask_by_uuid_decides_the_order():
    machine = healthy(2)
    backwards = uuids(machine.jaxcomm("inventory"))[::-1]
    run = machine.check(
        *only("p2p.*", "reshard.*"), env={"CUDA_VISIBLE_DEVICES": ",".join(backwards)}
    )
    assert (run.code, [device["uuid"] for device in run.report["devices"]]) == (0, backwards)


def test_the_host_never_holds_all_of_a_large_all_reduce(tmp_path):
    tracing = f"""
        import os, threading, time, tracemalloc

        def watch():
            while True:
                with open({str(tmp_path / "peaks")!r}, "a") as file:
                    print(tracemalloc.get_traced_memory()[1], file=file)
                time.sleep(0.1)

        def start():
            tracemalloc.start()
            threading.Thread(target=watch, daemon=True).start()

        os.register_at_fork(after_in_child=start)
    """
    run = healthy(4).check(
        *only("collective.large-all-reduce"), env=site(tmp_path, tracing) | FULL_SIZE
    )
    message, peak = 64 << 20, max(map(int, (tmp_path / "peaks").read_text().split()))
    assert run.code == 0 and message < peak < 2 * 4 * message  # all operands and all results
