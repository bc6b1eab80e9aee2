"""Cards that are faulty, taken, masked or exclusive."""

import re

import pytest

from tests.command import FULL_SIZE, around_programs
from tests.gpu.machines import emulated, only, uuids

pytestmark = pytest.mark.gpu

EXCLUSIVE = ["--compute-mode=exclusive"]
SMALL = only("ordinal.executable", "shard.data")


def test_each_gpu_is_opened_once_for_all_checks_between_processes(tmp_path):
    machine = emulated("A100,A100,A100", options=EXCLUSIVE)
    run = machine.check(*only("p2p.*", "reshard.*"), env={"HOME": tmp_path})
    assert (run.code, run.findings, list(tmp_path.iterdir())) == (0, [], []), run.text
    assert sorted(re.findall(r" context card (\d)", machine.journal)) == list("001122")


def test_experiments_never_share_a_gpu_in_exclusive_mode():
    machine = emulated("A100,A100,A100,A100", "copy-zeros:1,2", options=EXCLUSIVE)
    run = machine.check(*only("copy.pairs"))
    assert (run.code, run.blamed) == (1, [("wrong-result", [], [[1, 2]])]), run.text
    first, second, _, fourth = uuids(run)
    assert f"export CUDA_VISIBLE_DEVICES={first},{second},{fourth}" in run.text


@pytest.mark.any_jax
def test_a_permuted_mask_keeps_workers_off_the_hidden_card():
    machine = emulated("A100,A100,A100", options=EXCLUSIVE)
    run = machine.check(*SMALL, *only("p2p.*", "reshard.*"), env={"CUDA_VISIBLE_DEVICES": "2, 0"})
    assert (run.code, [gpu["index"] for gpu in run.report["gpus"]]) == (0, [2, 0]), run.text
    assert set(re.findall(r" context card (\d)", machine.journal)) == {"0", "2"}


def test_a_bad_card_is_named_under_a_permuted_mask():
    run = emulated("A100,A100,A100", "matmul-flip:2").check(
        *only("ordinal.executable"), env={"CUDA_VISIBLE_DEVICES": "1,2,0"}
    )
    assert (run.code, run.blamed) == (1, [("wrong-result", [1], [])])
    assert "PCI 0000:37:00.0" in run.findings[0]["summary"]


def test_a_card_that_multiplies_wrongly_is_named_and_no_flag_passes_for_its_cure():
    # Without the emulator's own flag against Triton, the products would bypass the faulty cuBLAS.
    flags = {"XLA_FLAGS": "--xla_gpu_autotune_level=0"}
    run = emulated("A100,A100", "matmul-flip:1").check(*SMALL, env=flags)
    assert (run.code, run.blamed) == (1, [("wrong-result", [1], [])]), run.text
    assert run.findings[0]["cure"] is None
    assert "Leave out device 1" in run.text
    assert f"export CUDA_VISIBLE_DEVICES={uuids(run)[0]}\n" in run.text


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ([], only("ordinal.executable", "shard.*", "p2p.*")),
        ([], [*only("shard.data"), "--timeout=3"]),
        (["--default-xla"], only("ordinal.executable")),
    ],
    ids=["alone", "while its peer waits", "while XLA tunes its kernels"],
)
def test_an_uncorrectable_error_names_its_card(options, chosen):
    machine = emulated("A100,A100", "kernel-ecc:1", options=options, alarms="card 1: planted")
    run = machine.check(*chosen)
    assert (run.code, run.blamed) == (1, [("ecc-error", [1], [])]), run.text
    assert uuids(run)[1] in run.findings[0]["summary"]


@pytest.mark.parametrize(
    ("fault", "check", "culprit"),
    [
        ("matmul-flip:1@64M", "ordinal.large", ([1], [])),
        ("memory-flip:1@512M", "ordinal.large", ([1], [])),
        ("copy-zeros:0,1@1M", "copy.*", ([], [[0, 1]])),
    ],
)
def test_the_quick_level_finds_faults_that_need_large_work(fault, check, culprit):
    run = emulated("A100,A100", fault).check(*only(check), "--no-diagnose", env=FULL_SIZE)
    assert (run.code, run.blamed) == (1, [("wrong-result", *culprit)]), run.text


def test_a_bad_cell_that_a_copy_meets_is_blamed_on_its_card_and_not_on_the_link():
    # XLA may put either direction's payload on this byte. Both have the stuck bit clear there.
    machine = emulated("A100,A100", "memory-stuck:1@429058K", options=["--memory=1G"])
    run = machine.check(*only("copy.pairs"), env=FULL_SIZE)
    assert (run.code, run.blamed) == (1, [("wrong-result", [1], [])]), run.text
    # A wrong upload names the card by itself. A wrong copy needs the experiment.
    assert "copy.pairs: upload" in run.text or "ordinal.memory (experiment)" in run.text, run.text


@pytest.mark.any_jax
def test_a_card_without_a_context_fails_and_the_others_keep_their_numbers():
    run = emulated("A100,A100,A100", "no-context:0").check(*SMALL)
    assert (run.code, run.blamed) == (1, [("missing-gpu", [0], [])]), run.text
    assert "XLA says: " in run.text and "CUDA_ERROR_UNKNOWN" in run.text
    assert (run.statuses["shard.data"], run.results["shard.data"]["devices"]) == ("pass", [1, 2])


@pytest.mark.parametrize(("held", "options"), [("1G", EXCLUSIVE), ("81900M", [])])
def test_a_card_that_another_job_holds_gives_no_verdict(held, options):
    machine = emulated("A100,A100", f"busy:0@{held}", options=options, alarms="refused card 0")
    run = machine.check(*only("ordinal.executable"), env={"TF_CPP_MIN_LOG_LEVEL": 3})
    assert (run.code, run.blamed) == (2, [("gpu-busy", [0], [])]), run.text
    assert run.results["ordinal.executable"]["devices"] == [1]
    assert "No link between GPUs was tested" not in run.text


@pytest.mark.parametrize(("held", "options"), [("1G", EXCLUSIVE), ("81900M", [])])
def test_nor_does_a_node_that_another_job_holds(held, options):
    run = emulated("A100", f"busy:0@{held}", options=options, alarms="refused card 0").check()
    assert (run.code, {found["cause"] for found in run.findings}) == (2, {"gpu-busy"}), run.text


def test_a_lost_card_does_not_fail_the_others():
    machine = emulated("A100,A100,A100", "no-context:0", options=["--nvml=Handle 0=error 8"])
    run = machine.check(*only("ordinal.executable"))
    assert (run.code, run.blamed) == (1, [("gpu-lost", [0], [])]), run.text
    assert run.results["ordinal.executable"]["devices"] == [1, 2]


def test_a_hung_card_is_named_before_xla_tunes_kernels_on_it():
    machine = emulated("A100,A100", "kernel-hang:1", options=["--default-xla"])
    run = machine.check(*only("ordinal.executable"), "--timeout", 3)
    assert (run.code, run.blamed) == (1, [("hang", [1], [])]), run.text


@pytest.mark.slow
def test_a_card_that_hangs_the_start_of_jax_is_named():
    run = emulated("A100,A100", "context-hang:1").check("--timeout", 2)
    assert (run.code, run.blamed) == (1, [("hang", [1], [])]), run.text


def test_a_compiler_bug_is_tried_on_virtual_devices_too(tmp_path):
    bug = """
        def around(execute, devices):
            return spoiled(execute(), devices[0]) if len(devices) > 2 else execute()
    """
    machine = emulated("A100,A100,A100")
    run = machine.check(*only("collective.permute"), env=around_programs(tmp_path, bug))
    assert (run.code, run.blamed) == (1, [("compiler-bug", [], [])])
    assert "on virtual CPU devices the same program is wrong too" in run.text
