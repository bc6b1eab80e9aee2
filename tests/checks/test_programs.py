"""The catalog's functions, driven in this process: each passes when healthy and can fail."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxcomm.checks.programs import layouts
from jaxcomm.checks.programs.worker import run_check
from jaxcomm.core import catalog, plan
from jaxcomm.core.events import Comparison, Mismatch, Outcome, Phase, Trial
from jaxcomm.core.faults import VALUE_KINDS, Fault
from jaxcomm.core.platforms import CPU, CUDA
from jaxcomm.core.task import Task
from jaxcomm.core.topology import Topology
from jaxcomm.device import proof
from jaxcomm.device.backend import WorkerDevices
from jaxcomm.device.context import CheckContext
from jaxcomm.diagnosis.observations import failures_in
from jaxcomm.engine.worker.channel import NoSupervisor

DEVICES = (0, 1, 2, 3)
QUICK = [
    row.id
    for row in catalog.select("quick", (), ["*large*"])
    if row.function and not row.between and row.only_where(Topology(DEVICES, CPU))
]
# The parts of these run in the same way, so faults are planted in one.
ONE_PART = {"collective.sizes": ("collectives of 1K",), "ordinal.kernels": ("float32 products",)}
COSTLY = ("shard.2d", "pipeline.two-stages", "ordinal.kernels")
SHARD = [check for check in QUICK if check.startswith("shard.")]


def machine(*faults):
    return WorkerDevices(CPU, dict(enumerate(jax.devices())), faults)


def mismatches(check, *faults, devices=DEVICES):
    supervisor = NoSupervisor()
    for task in plan.tasks_for(catalog.BY_ID[check], Topology(devices, CPU), seed=3):
        task = replace(task, parts=ONE_PART.get(check, ()) if faults else ())
        run_check(CheckContext(machine(*faults), task, supervisor))
    comparisons = [event for event in supervisor.events if isinstance(event, Comparison)]
    assert comparisons
    return [mismatch for comparison in comparisons for mismatch in comparison.mismatches]


@pytest.mark.parametrize(
    "check", [pytest.param(each, marks=[pytest.mark.slow] * (each in COSTLY)) for each in QUICK]
)
def test_each_check_passes_when_healthy_and_finds_each_damage_on_each_device(check):
    assert not mismatches(check)
    taking_part = {"ordinal.train-step": DEVICES[:1], "collective.subgroups": DEVICES[1:]}
    for device in taking_part.get(check, DEVICES):
        for kind in VALUE_KINDS:
            assert mismatches(check, Fault(kind, (device,))), (
                f"{kind} on device {device} was missed"
            )


@pytest.mark.parametrize(
    "check", ["ordinal.executable", "ordinal.eager", "ordinal.large", "copy.pairs"]
)
def test_without_a_collective_the_damage_stays_on_its_device(check):
    for kind in VALUE_KINDS:
        assert {mismatch.device for mismatch in mismatches(check, Fault(kind, (2,)))} == {2}


@pytest.mark.parametrize("check", [*SHARD, "collective.all-reduce", "collective.all-gather"])
def test_collectives_spread_the_damage_to_every_device(check):
    for kind in set(VALUE_KINDS) - {"bf16"}:  # which cannot spoil a train step's small integers
        holders = {mismatch.device for mismatch in mismatches(check, Fault(kind, (2,)))}
        assert holders == set(DEVICES), kind


def test_a_fault_with_a_least_size_spares_smaller_operations():
    def is_caught(check, size):
        return bool(mismatches(check, Fault("nan", (1,), min_size=size), devices=(0, 1)))

    assert (is_caught("copy.pairs", 4096), is_caught("copy.pairs", 4097)) == (True, False)
    assert (is_caught("ordinal.executable", 1 << 20), is_caught("ordinal.large", 1 << 20)) == (
        False,
        True,
    )


def test_a_fault_with_a_rate_acts_on_that_share_of_runs_of_one_task():
    fault = Fault("nan", (0,), rate=0.25)
    caught = sum(bool(mismatches("ordinal.executable", fault, devices=(0,))) for _ in range(200))
    assert 15 < caught < 90  # six standard deviations to either side


@pytest.mark.parametrize("check", ["shard.bfloat16", "shard.attention", "shard.moe"])
def test_a_device_can_do_a_sharded_checks_work_alone(check):
    def is_wrong(*faults):
        supervisor, task = NoSupervisor(), Task(catalog.BY_ID[check].like_work_alone, ((2,),))
        run_check(CheckContext(machine(*faults), task, supervisor))
        (comparison,) = [event for event in supervisor.events if isinstance(event, Comparison)]
        assert (task.check, comparison.devices) == (check, (2,))
        return bool(comparison.mismatches)

    assert (is_wrong(), is_wrong(Fault("nan", (2,)))) == (False, True)


@pytest.mark.parametrize(
    "check", [*SHARD, "pipeline.two-stages", "collective.all-reduce", "collective.reduce-scatter"]
)
def test_each_reduction_misses_a_dropped_contribution(check):
    for device in DEVICES:
        assert mismatches(check, Fault("drop-reduce", (device,)))


@pytest.mark.parametrize("check", ["shard.bfloat16", "shard.float16", "shard.adam", "shard.steps"])
def test_checks_that_cannot_be_exact_still_fail(check):
    assert not mismatches(check)
    assert mismatches(check, Fault("drop-reduce", (2,)))


@pytest.mark.parametrize(
    ("check", "leaf", "caught"),
    [
        ("shard.2d", "loss", False),
        ("shard.2d", "grads/layer1/bias", False),
        ("shard.2d", "grads/layer1/kernel", True),
        ("shard.data", "loss", True),
    ],
)
def test_last_bits_may_differ_only_between_communicators(monkeypatch, check, leaf, caught):
    def read(self, what, results, original=CheckContext.read):
        got = original(self, what, results)
        if what == "float32 train step":
            first = got[leaf][0]
            got[leaf][0] = replace(first, values=np.nextafter(first.values, np.float32(np.inf)))
        return got

    monkeypatch.setattr(CheckContext, "read", read)
    monkeypatch.setattr(CheckContext, "thorough", True)
    assert bool(mismatches(check)) == caught


def test_a_link_fault_hits_both_directions_and_no_other_pair():
    wrong = mismatches("copy.pairs", Fault("zeros", (1, 3)))
    assert sorted((m.device, m.pattern) for m in wrong) == [(1, "zeros"), (3, "zeros")]


@pytest.mark.parametrize(
    ("kind", "patterns"),
    [
        ("zeros", ["zeros", "zeros"]),
        ("stale", ["never written", "stale"]),
        ("swap", ["misrouted", "misrouted"]),
    ],
)
def test_zeros_stale_and_misrouted_data_are_told_apart(kind, patterns):
    wrong = mismatches("collective.all-gather", Fault(kind, (2,)))
    assert [m.pattern.partition(":")[0] for m in wrong if m.device == 0] == patterns


def test_a_step_that_was_not_sharded_is_refused(monkeypatch):
    monkeypatch.setitem(layouts.LAYOUTS, "data", replace(layouts.LAYOUTS["data"], batch=None))
    with pytest.raises(proof.NotSharded, match="holds no all-reduce or reduce-scatter"):
        mismatches("shard.data")


def test_an_output_in_the_wrong_place_is_refused():
    context = CheckContext(machine(), Task("shard.data", (DEVICES,)), NoSupervisor())
    split = NamedSharding(context.mesh(DEVICES, {"data": 4}), PartitionSpec("data"))
    for wrong in (context.alone(0), NamedSharding(split.mesh, PartitionSpec())):
        with pytest.raises(proof.NotSharded, match="lives on"):
            proof.require_placement("step", {"x": jax.device_put(np.ones(8), wrong)}, {"x": split})


def test_programs_of_one_name_are_told_apart_and_each_is_compiled_once():
    context = CheckContext(machine(), Task("ordinal.executable", ((0,),)), NoSupervisor())
    there = context.alone(0)

    def build(function, size=2):
        arguments = context.place("ones", (np.ones(size, np.float32),), there)
        program = context.compile("step", function, arguments, there)
        return program, program.executable(*arguments).tolist()

    def times(factor):
        return lambda x: x * factor

    assert build(lambda x: x + 1)[1] == [2, 2]
    assert build(lambda x: x * 10)[1] == [10, 10]
    assert [build(times(factor))[1] for factor in (3, 4)] == [[3, 3], [4, 4]]
    assert [build(times(np.array([n, 0])))[1] for n in (5, 6)] == [[5, 0], [6, 0]]
    assert [build(partial(jax.lax.mul, n))[1] for n in (7.0, 8.0)] == [[7, 7], [8, 8]]
    assert build(times(3), size=3)[1] == [3, 3, 3]
    assert build(times(3))[0] is build(times(3))[0]


@pytest.mark.parametrize("check", QUICK)
def test_a_check_that_is_repeated_compiles_nothing_again(check):
    mismatches(check)
    supervisor = NoSupervisor()
    for task in plan.tasks_for(catalog.BY_ID[check], Topology(DEVICES, CPU), seed=4):
        run_check(CheckContext(machine(), task, supervisor))
    kinds = {event.kind for event in supervisor.events if isinstance(event, Phase)}
    assert "run" in kinds and "compile" not in kinds


def test_collectives_are_read_from_opcodes_and_not_from_names():
    hlo = """
      %all-gather.1 = f32[8]{0} fusion(%all-to-all.2), metadata={op_name="all-to-all"}
      %a = (f32[8]{0}, f32[]) all-reduce-start(%x, %y), to_apply=%add
    """
    assert proof.collectives_in(hlo) == {"all-reduce"}


def test_wrong_values_are_reported_although_the_driver_no_longer_answers(monkeypatch):
    def failing(ordinal):
        raise RuntimeError("CUDA error 719")

    monkeypatch.setattr("jaxcomm.device.context.free_and_taken", failing)
    supervisor, cards = NoSupervisor(), replace(machine(), platform=CUDA)
    wrong = Comparison("x", "exact", (0, 1), (Mismatch("x", 1, 1, 1, (), "1", "0"),))
    CheckContext(cards, Task("copy.pairs", ((0, 1),)), supervisor).emit(wrong)
    assert supervisor.events == [wrong]


@pytest.mark.parametrize("sender", [1 << 20, 5 << 20])
def test_the_memory_to_test_is_that_of_the_fullest_rank_even_if_its_values_were_right(
    monkeypatch, sender
):
    task, outcomes = Task("p2p.pairs", ((0,), (1,))), []
    wrong = (Mismatch("x", 1, 1, 1, (), "1", "0"),)
    for rank, (taken, mismatches) in enumerate([(sender, ()), (3 << 20, wrong)]):
        monkeypatch.setattr("jaxcomm.device.context.free_and_taken", lambda _, n=taken: (0, n))
        supervisor = NoSupervisor()
        context = CheckContext(replace(machine(), platform=CUDA), task, supervisor, rank)
        context.emit(Comparison("x", "bitwise", (0, 1), mismatches))
        outcomes.append(Outcome(tuple(supervisor.events)))
    (failure,) = failures_in(Trial(task, tuple(outcomes)))
    assert failure.taken == max(sender, 3 << 20)
