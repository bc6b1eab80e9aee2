"""jaxcomm burn, and the speed of links."""

import pytest

from tests.command import site
from tests.gpu.machines import emulated, healthy, only

pytestmark = pytest.mark.gpu
SMALL = ["--memory", "1G"]
TINY = ["--memory", "560M"]  # all of it is tested, however slow the host is


@pytest.mark.slow
def test_a_healthy_mixed_box_passes_in_every_type_of_each_card():
    done = emulated("A100,A100,H100", options=SMALL).jaxcomm("burn", "4s", "--strict")
    assert (done.code, set(done.statuses.values())) == (0, {"pass"}), done.text
    sides = done.results["burn.products"]["facts"]["sides"]
    assert sorted(map(len, sides.values())) == [6, 6, 7]
    assert {sample["quantity"] for sample in done.report["samples"]} == {"speed", "temperature"}


@pytest.mark.parametrize(
    ("fault", "check", "seconds", "cause"),
    [
        ("matmul-rare:1@20", "burn.products", "5s", "wrong-result"),
        ("matmul-hot:1@3", "burn.products", "8s", "wrong-result"),
        ("slow-card:1@18", "burn.speed", "5s", "slow"),
        ("slow-card:1@3000", "burn.speed", "2s", "slow"),
        ("falls-off:1@300", "burn.health", "60s", "gpu-lost"),
    ],
)
@pytest.mark.slow
def test_the_bad_card_is_named(fault, check, seconds, cause):
    machine = emulated("A100,A100", fault, options=SMALL, alarms="card 1: planted")
    done = machine.jaxcomm("burn", seconds, "--only", check)
    assert (done.code, done.blamed) == (1, [(cause, [1], [])]), done.text


def stalling(folder, when):
    """The host leaves the cards idle for 3 s after each second of work, as if it were swapping."""
    source = f"""
        import time, traceback
        import jax

        def call(*arguments, original=jax.stages.Compiled.__call__):
            global last
            frames = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe()))
            ledger = next((names["ledger"] for names in frames if "ledger" in names), None)
            if ledger and {when} and time.monotonic() > last + 1:
                time.sleep(3)
                last = time.monotonic()
            return original(*arguments)

        jax.stages.Compiled.__call__, last = call, 0
    """
    return site(folder, source)


@pytest.mark.slow
def test_a_burn_that_paused_goes_on_until_the_card_is_hot(tmp_path):
    machine = emulated("T4", "matmul-hot:0@4", options=SMALL)
    env = stalling(tmp_path, "ledger.elapsed < 6")
    done = machine.jaxcomm("burn", "6s", "--only", "burn.products", env=env)
    assert (done.code, done.blamed) == (1, [("wrong-result", [0], [])]), done.text
    assert "Other work than products on device 0 when hot" in done.text


@pytest.mark.slow
def test_a_burn_that_keeps_pausing_gives_no_verdict(tmp_path):
    env = stalling(tmp_path, "ledger.elapsed")
    done = emulated("T4", options=TINY).jaxcomm(
        "burn", "5s", *only("burn.products", "burn.memory"), env=env
    )
    assert (done.code, done.blamed) == (2, [("not-measured", [], [])]), done.text
    assert " s of load on device 0: it paused " in done.text


@pytest.mark.parametrize(
    ("fault", "seconds", "said"),
    [
        ("memory-stuck:0@520M", "2s", "1 word with wrong bits 0x00000010"),
        ("memory-alias:0@470M", "2s", "1,024 words with wrong bits"),
        ("memory-coupled:0@492445442", "2s", "1 word with wrong bits"),
        ("memory-fade:0@3", "12s", "1 word with wrong bits 0x00001000"),
    ],
)
def test_a_fault_of_memory_is_found(fault, seconds, said):
    done = emulated("A100", fault, options=TINY).jaxcomm("burn", seconds, "--only", "burn.memory")
    assert (done.code, done.blamed) == (1, [("wrong-result", [0], [])]), done.text
    assert said in done.text and "of the free memory of device 0" in done.text


def test_an_xid_and_a_hot_card_are_told():
    answers = ["Xid 0=0|0|48|0", "CurrentClocksEventReasons 0=64", "Temperature 0 0=91"]
    machine = emulated("T4", options=[*SMALL, *(f"--nvml={each}" for each in answers)])
    done = machine.jaxcomm("burn", "2s", "--only", "burn.health")
    assert done.blamed == [("ecc-error", [0], []), ("gpu-throttled", [0], [])], done.text
    assert "at up to 91 C" in done.text


def test_the_short_forms_pass():
    done = healthy(1).check("--only", "ordinal.types", "--only", "ordinal.memory", "--strict")
    assert (done.code, done.statuses["ordinal.memory"]) == (0, "pass"), done.text


def test_the_short_form_names_a_lone_card_whose_pages_share_their_cells():
    machine = emulated("A100", "memory-alias:0@470M", options=TINY)
    done = machine.check("--only", "ordinal.memory", "--no-diagnose")
    assert (done.code, done.blamed) == (1, [("wrong-result", [0], [])]), done.text


def test_bandwidth_names_a_slow_link():
    # Without a delay of their own, the healthy links would measure only the host's load.
    machine = emulated(
        "A100,A100,A100", "slow-link:0,2@100", "slow-link:0,1@15", "slow-link:1,2@15"
    )
    done = machine.jaxcomm("bandwidth", "-e", "64K", "-n", 5, "--only", "copy.timed")
    assert done.blamed == [("slow", [], [[0, 2]])], done.text


def test_a_test_of_memory_keeps_within_xlas_limit_and_is_not_taken_for_a_hang():
    machine = emulated("A100", options=["--memory=1G"])
    limit = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.05", "FULL_SIZE": 1}
    run = machine.check("--only=ordinal.memory", "--timeout=8", env=limit)
    assert (run.code, run.statuses["ordinal.memory"]) == (0, "pass"), run.text
