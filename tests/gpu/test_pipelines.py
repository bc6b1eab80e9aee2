"""Pipelines that wait for nothing, and the faults that only they meet."""

import pytest

from tests.command import FULL_SIZE
from tests.gpu.machines import emulated, healthy, only

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def test_every_schedule_passes_on_two_to_four_stages():
    run = healthy(4).check(*only("pipeline.processes"))
    result = run.results["pipeline.processes"]
    assert (run.code, result["facts"]["transport"]) == (0, "CuPy NCCL"), run.text
    assert len(result["facts"]["most passes in flight"]) == 3 * 3


def test_small_healthy_cards_pass_with_smaller_messages():
    run = emulated("A100,A100", options=["--memory=1G"]).check(
        *only("pipeline.bfloat16"), env=FULL_SIZE
    )
    assert (run.code, run.statuses["pipeline.bfloat16"]) == (0, "pass"), run.text
    assert any("a card is too small" in gap for gap in run.report["not_tested"])


def test_cards_that_are_too_small_for_any_pipeline_are_out_of_memory_and_not_faulty():
    run = emulated("A100,A100", options=["--memory=520M"]).check(
        *only("pipeline.bfloat16"), env=FULL_SIZE
    )
    assert (run.code, run.blamed) == (1, [("out-of-memory", [], [])]), run.text


@pytest.mark.parametrize(
    ("fault", "check", "cure"),
    [
        ("copy-late:0,1@2M", "two-stages", None),
        ("nccl-send-early:0,1", "1f1b", {"NCCL_P2P_DISABLE": "1"}),
    ],
)
def test_a_fault_of_ordering_names_its_link(fault, check, cure):
    env = FULL_SIZE if "@" in fault else None  # it needs a message of some size
    run = emulated("A100,A100", fault).check(*only(f"pipeline.{check}"), env=env)
    assert (run.code, run.blamed) == (1, [("wrong-result", [], [[0, 1]])]), run.text
    assert "a fault of ordering" in run.findings[0]["summary"]
    assert (run.findings[0]["cure"] or {}).get("env") == cure


def test_a_bad_page_under_a_message_is_blamed_on_its_card_and_not_on_the_link():
    machine = emulated("A100,A100", "memory-alias:0@510M", options=["--memory=640M"])
    run = machine.check(*only("pipeline.two-stages"), env=FULL_SIZE)
    assert (run.code, run.blamed) == (1, [("wrong-result", [0], [])]), run.text
    assert "from stage 1 to stage 0" in run.text and "ordinal.memory (experiment)" in run.text
    assert "intermittent" not in run.text


def test_an_nccl_that_hangs_only_both_ways_is_named():
    machine = emulated("A100,A100", "nccl-two-way@1M")
    run = machine.check(*only("pipeline.1f1b"), "--timeout", 2, env=FULL_SIZE)
    assert (run.code, run.blamed) == (1, [("nccl-bug", [], [])]), run.text
    assert "hangs, when it sends and receives in one group" in run.findings[0]["summary"]


def test_a_mixed_box_gets_a_plan_in_which_a_slow_group_has_fewer_layers():
    machine = emulated("A100,A100,A800,A10", "slow-card:2@4")
    run = machine.check(*only("mixed.mesh"), "--skip=mixed.groups-agree", "--skip=mixed.per-*")
    assert (run.blamed, run.statuses["mixed.pipeline"]) == ([("mixed-gpu-models", [], [])], "pass")
    plan = run.report["plan"]
    assert [(s["devices"], s["process"], s["transports"]) for s in plan["stages"]] == [
        ([0, 1], 0, ["device_put", "CuPy NCCL"]),
        ([2], 0, ["CuPy NCCL"]),
        ([3], 1, []),
    ]
    first, slow, small = (stage["layers"] for stage in plan["stages"])
    assert (first + slow + small, slow < 4 < first, small <= 2) == (12, True, True)
    assert len(plan["timeline"]) == 2 * 3 * plan["micro_batches"]
    assert "A plan that has run: 1F1B on 3 stages" in run.findings[0]["evidence"]


def test_a_plan_goes_around_copies_that_fail():
    machine = emulated("A100,A800", "copy-zeros:0,1")
    run = machine.check(*only("mixed.mesh"), "--skip=mixed.groups-agree", "--no-diagnose")
    assert run.statuses["mixed.pipeline"] == "fail"
    assert run.report["plan"]["stages"][0]["transports"] == ["CuPy NCCL"]


def test_a_late_copy_fails_a_burn():
    machine = emulated("A100,A100", "copy-late:0,1", options=["--memory", "1G"])
    run = machine.jaxcomm("burn", "1s", *only("burn.pipeline"))
    assert (run.code, run.blamed) == (1, [("wrong-result", [], [[0, 1]])]), run.text
    assert run.statuses["burn.pipeline"] == "fail"
