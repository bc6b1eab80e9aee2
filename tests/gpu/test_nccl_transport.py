"""NCCL when it fails, and when it is merely slow or sums in another order."""

import pytest

from tests.command import ALL_CURES
from tests.gpu.machines import emulated, only

pytestmark = pytest.mark.gpu

P2P = (*only("p2p.*"), "--no-diagnose")


def test_a_failed_constructor_names_the_pair_the_phase_nccls_warning_and_a_cure():
    run = emulated("A100,A100", "nccl-refuse:0,1").check(*only("p2p.*"), env=ALL_CURES)
    assert (run.code, run.blamed) == (1, [("p2p-broken", [], [[0, 1]])])
    assert "in phase 'create the NCCL communicator of devices 0, 1'" in run.text
    assert "NCCL WARN Cuda failure 'invalid argument'" in run.text
    cure = run.findings[0]["cure"]
    assert (cure["env"], cure["verified"]) == ({"NCCL_P2P_DISABLE": "1"}, True)


@pytest.mark.any_jax
def test_an_asynchronous_error_aborts_the_communicator():
    machine = emulated("A100,A100", "nccl-error:0,1")
    run = machine.check(*P2P)
    (breakdown,) = run.results["p2p.pairs"]["breakdowns"]
    assert run.code == 1 and "NCCL_ERROR_REMOTE_ERROR" in breakdown["detail"]
    assert breakdown["phase"]["name"].startswith(("send ", "receive "))
    assert " abort nccl-" in machine.journal


def test_a_stall_is_a_hang_and_gets_no_extra_time():
    run = emulated("A100,A100", "nccl-hang:0,1").check(*P2P, "--timeout", 3)
    assert (run.code, run.findings[0]["cause"]) == (1, "hang")
    assert "the ranks all arrived at the operation, and it still hangs" in run.text
    assert "made no progress for 9 s" in run.text


@pytest.mark.any_jax
def test_a_failed_stream_is_an_error():
    script = """if True:
        import jax, time
        from jaxcomm.device.transport.cupy_device import CupyDevice
        device = CupyDevice(jax.devices()[1])
        print(device.is_idle())
        jax.device_put(1.0, jax.devices()[1]) + 1
        for _ in range(3000):
            device.is_idle(), time.sleep(0.01)
    """
    done = emulated("A100,A100", "kernel-ecc:1", alarms="card 1: planted").python("-c", script)
    assert done.stdout == "True\n" and "CUDARuntimeError: cudaErrorECCUncorrectable" in done.stderr


@pytest.mark.slow
def test_corrupted_data_names_its_link_and_the_cost_of_its_cure():
    run = emulated("A100,A100,A100", "nccl-flip:0,2").check(*only("p2p.*"))
    assert (run.code, run.blamed) == (1, [("wrong-result", [], [[0, 2]])]), run.text
    assert "(bit 12 flipped)" in run.text
    assert "export NCCL_P2P_DISABLE=1" in run.text and "changes a healthy link from" in run.text


@pytest.mark.slow
def test_a_hung_link_is_named_and_its_cure_verified():
    run = emulated("A100,A100,A100", "nccl-hang:1,2").check(
        *only("collective.all-reduce", "p2p.*"), "--timeout", 3
    )
    assert (run.code, run.blamed) == (1, [("hang", [], [[1, 2]])]), run.text
    cure = run.findings[0]["cure"]
    assert (cure["env"], cure["verified"]) == ({"NCCL_P2P_DISABLE": "1"}, True)


@pytest.mark.slow
def test_a_slow_start_is_no_hang():
    machine = emulated("A100,A100", "nccl-slow-start:0@12000", "nccl-slow-start:1@12000")
    chosen = only("collective.all-reduce", "p2p.pairs", "collective.processes-xla")
    run = machine.check(*chosen, "--timeout", 3, "--no-diagnose")
    assert (run.code, run.findings) == (0, []), run.text


@pytest.mark.slow
def test_a_start_that_never_ends_is_a_hang_at_the_limit():
    run = emulated("A100,A100", "nccl-slow-start:1@999000").check(*P2P, "--timeout", 2)
    assert (run.code, run.findings[0]["cause"]) == (1, "hang")
    assert "made no progress for 18 s" in run.text


def test_communicators_may_sum_in_different_orders():
    machine = emulated(",".join(["A100"] * 8), "nccl-reversed:1")
    run = machine.check(*only("shard.2d-transposed"), "--no-diagnose")
    assert (run.code, run.findings) == (0, []), run.text
