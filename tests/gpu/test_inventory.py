"""jaxcomm inventory, where CUDA has a say beside NVML."""

import pytest

from tests.command import FULL_SIZE
from tests.gpu.machines import emulated, uuids

pytestmark = pytest.mark.gpu


def inventory(models, *faults, nvml=()):
    options = [f"--nvml={answer}" for answer in nvml]
    # CUDA puts the card with the most multiprocessors first.
    run = emulated(models, *faults, options=options).jaxcomm("inventory", env=FULL_SIZE)
    of_gpus = ("host.driver", "host.gpus", "host.links")
    return run, [(f["cause"], f["devices"]) for f in run.findings if f["checks"][0] in of_gpus]


def test_ordinals_are_cudas_and_not_nvmls():
    run, found = inventory("A100,H100", nvml=["TotalEccErrors 0 1 0=1"])
    assert ([gpu["index"] for gpu in run.report["gpus"]], found) == ([1, 0], [("ecc-error", [1])])
    assert run.findings[0]["summary"].startswith("GPU 1 (NVIDIA A100")
    assert "nvidia-smi's GPU 0" in run.text and "assume" not in run.text


def test_a_card_that_cuda_does_not_show_is_missing():
    run, found = inventory("A100,A100,A100", "cuda-hidden:1")
    assert (run.code, found) == (1, [("missing-gpu", [2])])
    assert "PCI 0000:27:00.0" in run.findings[0]["summary"]


@pytest.mark.parametrize(
    ("status", "cause"), [(802, "fabric-manager"), (999, "driver-unavailable")]
)
def test_cuda_that_does_not_start_blames_no_card(status, cause):
    run, found = inventory("H100,H100", f"cuda-init:0@{status}")
    assert (run.code, found) == (1, [(cause, [])])


def test_cuda_disproves_an_unknown_error_of_nvml_but_not_a_lack_of_power():
    run, found = inventory("A100,A100", nvml=["Handle 1=error 999"])
    assert (found, run.statuses["host.gpus"], all(uuids(run))) == ([], "skip", True)
    run, found = inventory("A100,A100", nvml=["Handle 1=error 8"])
    assert found == [("gpu-lost", [1])] and "Insufficient External Power" in run.text


def test_cuda_tells_which_mig_slice_is_visible():
    shown = uuids(inventory("A100")[0])[0].replace("GPU", "MIG")
    answers = ["UUID 0=GPU-card", "MigMode 0=1 1", "MaxMigDeviceCount 0=7", "MigHandle 0 0=50"]
    run, _ = inventory("A100", nvml=[*answers, "Name 50=A100 MIG 1g.10gb", f"UUID 50={shown}"])
    assert uuids(run) == [shown]
