"""tools/gpu_run.sh, on the machine that it is planned for."""

import re
import sys

import pytest

from tests.command import ROOT
from tests.gpu.machines import emulated

pytestmark = pytest.mark.gpu


def gpu_run(machine, folder, *steps, **settings):
    env = {"PYTHON": sys.executable, "OUT": folder, **settings}
    return machine.execute("bash", ROOT / "tools/gpu_run.sh", *steps, env=env)


def test_one_healthy_gpu_passes_with_no_link_to_measure(tmp_path):
    done = gpu_run(emulated("H100"), tmp_path, "inventory", "planted", "bandwidth", "verify")
    assert done.returncode == 0, done.stdout
    assert "bandwidth: left out" in (tmp_path / "log.txt").read_text()
    reports = {path.stem for path in tmp_path.glob("*.json")}
    assert reports == {"inventory", "planted", "verify"}


def test_the_memory_for_a_target_is_that_of_the_program_as_it_runs(tmp_path):
    done = gpu_run(emulated("H100"), tmp_path, "target")
    assert done.returncode == 0, done.stdout
    assert re.search(r"peak on the card: .* MiB, a ratio of (0\.9|1\.0)", done.stdout)


@pytest.mark.slow
def test_kernels_show_their_margins_and_a_burn_is_compared_with_a_bare_loop(tmp_path):
    done = gpu_run(
        emulated("T4", options=["--memory", "1G"]), tmp_path, "kernels", "burn", BURN="2s"
    )
    assert done.returncode == 0, done.stdout
    assert re.search(r" 0\.\d{3}  float32 rsqrt\n", done.stdout)
    assert re.search(r"bare loop +ratio\nfloat32 .* \d\.\d\d\n", done.stdout)


def test_a_bad_card_fails(tmp_path):
    machine = emulated("H100", options=["--nvml=TotalEccErrors 0 1 0=3"])
    done = gpu_run(machine, tmp_path, "inventory")
    assert done.returncode == 1 and "inventory: failed" in done.stdout


def test_a_run_that_is_cut_off_keeps_its_log_and_report_and_does_not_pass(tmp_path):
    done = gpu_run(emulated("H100", "kernel-hang:0"), tmp_path, "quick", "full", BUDGET=20)
    log = (tmp_path / "log.txt").read_text()
    assert done.returncode == 2 and (tmp_path / "quick.json").exists()
    assert "quick: no verdict" in log and "full: not run" in log
