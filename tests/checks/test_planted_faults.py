"""Planted faults through the real command: each is caught, and its culprit named."""

import shlex

import pytest

from tests.command import around_programs, check, jaxcomm, site


@pytest.mark.slow
def test_the_reference_device_can_be_the_culprit():
    run = check("--devices", 2, "--only", "shard.data", "--inject", "nan,device=0")
    assert (run.code, run.blamed) == (1, [("wrong-result", [0], [])])


@pytest.mark.slow
def test_a_link_is_named_and_not_its_ends():
    run = check("--devices", 3, "--only", "collective.all-gather", "--inject", "nan,link=0-1")
    assert (run.code, run.blamed) == (1, [("wrong-result", [], [[0, 1]])])


@pytest.mark.slow
def test_a_card_whose_nan_reaches_every_replica_is_not_cleared(tmp_path):
    """It is right in all but the train step, where its share of the targets is NaN."""
    fault = """
        import jax

        def call(self, *arguments, original=jax.stages.Compiled.__call__):
            if len(arguments) == 4:
                y = arguments[3]
                parts = [s.data * float("nan") if s.device.id == 2 else s.data
                         for s in y.addressable_shards]
                y = jax.make_array_from_single_device_arrays(y.shape, y.sharding, parts)
                arguments = (*arguments[:3], y)
            return original(self, *arguments)

        jax.stages.Compiled.__call__ = call
    """
    run = check("--devices", 4, "--only", "shard.data", env=site(tmp_path, fault))
    assert (run.code, run.blamed) == (1, [("wrong-result", [2], [])])


@pytest.mark.slow
def test_a_card_that_is_wrong_now_and_then_is_named():
    fault = "bitflip,device=1,rate=0.25"
    run = check("--devices", 3, "--only", "*.all-reduce", "--soak", "6s", "--inject", fault)
    assert (run.code, run.blamed) == (1, [("wrong-result", [1], [])])
    assert run.report["planted"] == [fault]
    assert "it is intermittent" in run.text and "--soak" in run.findings[0]["rerun"]


@pytest.mark.slow
def test_a_card_that_is_wrong_only_in_large_work_is_named_and_not_its_link():
    fault = "zeros,device=1,min-size=1M"
    run = check("--devices", 2, "--only", "copy.*", "--level", "full", "--inject", fault)
    assert (run.code, run.blamed) == (1, [("wrong-result", [1], [])])
    assert (run.statuses["copy.pairs"], run.statuses["copy.large"]) == ("pass", "fail")


@pytest.mark.any_jax
def test_a_dropped_contribution_is_traced_although_all_replicas_agree():
    run = check("--devices", 4, "--only", "shard.data", "--inject", "drop-reduce,device=1")
    assert (run.code, run.blamed) == (1, [("wrong-result", [1], [])])


@pytest.mark.slow
def test_a_failure_says_where_and_how_to_repeat_it():
    chosen = ("--only", "ordinal.executable", "--only", "collective.permute")
    run = check("--devices", 3, *chosen, "--seed", 5, "--inject", "bitflip,device=1")
    (finding,) = run.findings
    assert run.report["planted"] == ["bitflip,device=1"]
    wrong = run.results[finding["checks"][0]]["wrong"][0]["mismatches"][0]
    assert f"{wrong['leaf']} on device 1: 1 of 16,384 elements wrong" in run.text
    assert f"worst at {wrong['index']}: got {wrong['got']}, expected {wrong['want']}" in run.text
    again = jaxcomm(*shlex.split(finding["rerun"])[1:])
    assert again.returncode == 1
    assert finding["evidence"][1] in again.stdout


@pytest.mark.parametrize(("value", "code"), [("1", 0), ("0", 1)])
def test_unless_lifts_a_fault(value, code):
    fault = "zeros,device=1,unless=NCCL_P2P_DISABLE=1"
    options = ("--devices", 2, "--only", "copy.*", "--inject", fault)
    assert check(*options, env={"NCCL_P2P_DISABLE": value}).code == code


@pytest.mark.slow
def test_an_error_that_keeps_its_place_in_the_mesh_blames_no_card(tmp_path):
    bug = """
        def around(execute, devices):
            return spoiled(execute(), devices[-1]) if len(devices) > 2 else execute()
    """
    run = check("--devices", 4, "--only", "shard.data", env=around_programs(tmp_path, bug))
    assert (run.code, run.blamed) == (1, [("compiler-bug", [], [])])


@pytest.mark.slow
def test_an_error_that_follows_the_card_blames_it(tmp_path):
    fault = """
        def around(execute, devices):
            return spoiled(execute(), 2) if len(devices) > 2 else execute()
    """
    run = check("--devices", 4, "--only", "shard.data", env=around_programs(tmp_path, fault))
    assert (run.code, run.blamed) == (1, [("wrong-result", [2], [])])


def test_a_build_that_is_wrong_on_every_device_blames_none(tmp_path):
    bug = "def around(execute, devices): return spoiled(execute(), devices[0])"
    run = check("--devices", 3, "--only", "ordinal.*", env=around_programs(tmp_path, bug))
    assert run.code == 1
    assert set(map(str, run.blamed)) == {str(("compiler-bug", [], []))}


@pytest.mark.slow
def test_a_sole_device_is_accused_only_of_what_no_compiler_could_cause(tmp_path):
    bug = "def around(execute, devices): return spoiled(execute(), devices[0])"
    run = check("--devices", 1, "--only", "ordinal.executable", env=around_programs(tmp_path, bug))
    assert (run.blamed, run.findings[0]["suspects"]) == ([("wrong-result", [], [])], [0])
    run = check("--devices", 1, "--only", "ordinal.executable", "--inject", "bitflip,device=0")
    assert run.blamed == [("wrong-result", [0], [])]


@pytest.mark.slow
def test_copies_that_all_deliver_zeros_accuse_no_single_part(tmp_path):
    zeros = """
        import jax

        def put(x, *rest, original=jax.device_put):
            return original(x * 0 if isinstance(x, jax.Array) else x, *rest)

        jax.device_put = put
    """
    run = check("--devices", 5, "--only", "copy.*", env=site(tmp_path, zeros))
    assert (run.code, run.blamed) == (1, [("wrong-result", [], [])])


def test_a_fault_that_never_acted_is_pointed_out():
    run = check("--devices", 3, "--only", "collective.subgroups", "--inject", "nan,device=0")
    assert run.code == 0
    assert "The planted fault nan,device=0 never acted." in run.text
