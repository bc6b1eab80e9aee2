"""Pipelines in this process: what they wait for, and what they notice."""

import jax
import numpy as np
import pytest

from jaxcomm.checks.programs.pipeline import checks, judging, runner, updates
from jaxcomm.checks.programs.pipeline.links import Links
from jaxcomm.checks.programs.pipeline.schedules import NAMES, ONE_F_ONE_B
from jaxcomm.checks.programs.worker import run_check
from jaxcomm.core.events import Comparison, Skipped
from jaxcomm.core.faults import Fault
from jaxcomm.core.task import Task
from jaxcomm.device import context as contexts
from jaxcomm.device.context import CheckContext
from jaxcomm.device.proof import MemoryGrows
from jaxcomm.device.transport import peers
from jaxcomm.device.transport.interface import DevicePutTransport, TransportMissing
from jaxcomm.engine.worker.channel import NoSupervisor
from jaxcomm.models import transformer
from tests.checks.test_programs import machine

UNEQUAL = ((0, 1), (2,))


def wrong_in(check, *faults, stages=UNEQUAL):
    supervisor = NoSupervisor()
    check(CheckContext(machine(*faults), Task("pipeline.two-stages", stages), supervisor))
    comparisons = [event for event in supervisor.events if isinstance(event, Comparison)]
    assert comparisons
    return [each for each in comparisons if each.mismatches]


def test_after_the_warm_up_nothing_is_read_and_the_supervisor_is_not_asked(monkeypatch):
    def check(context):
        with Links(context, UNEQUAL) as links:
            pipelines = [checks.mlp_pipeline(links, name, 0) for name in NAMES]
            for pipeline in pipelines:
                pipeline.settle([pipeline.step(0)])
            with monkeypatch.context() as patch:
                patch.setattr(NoSupervisor, "gather", None)
                patch.setattr(type(jax.numpy.zeros(1)), "_value", property(pytest.fail))
                patch.setattr(np, "asarray", None)
                for pipeline in pipelines:
                    pipeline.settle([pipeline.step(step) for step in range(1, checks.STEPS)])
            for pipeline in pipelines:
                checks.report(context, judging.judged_run(pipeline))

    assert not wrong_in(check)


@pytest.mark.parametrize("check", [checks.every_schedule, checks.in_bfloat16, checks.late_rank])
def test_a_link_that_is_wrong_hop_by_hop_too_has_no_fault_of_ordering(check, monkeypatch):
    monkeypatch.setattr(checks, "_LATE_SECONDS", 0)
    (wrong,) = wrong_in(check, Fault("bitflip", (1, 2)))
    assert (wrong.devices, wrong.method, wrong.unordered) == ((1, 2), "bitwise", False)
    assert "the activations of micro-batch 0 from stage 0 to stage 1" in wrong.what


@pytest.mark.parametrize("smallest", [0, 1 << 15])
def test_what_is_wrong_only_without_a_wait_is_a_fault_of_ordering_on_its_link(
    monkeypatch, smallest
):
    def post(self, messages, wait, original=DevicePutTransport.post):
        return [
            x * 0 if not wait and (m.sender, m.receiver) == (2, 0) and m.size > smallest else x
            for m, x in zip(messages, original(self, messages, wait), strict=True)
        ]

    monkeypatch.setattr(DevicePutTransport, "post", post)
    monkeypatch.setattr(CheckContext, "thorough", bool(smallest))
    (wrong,) = wrong_in(checks.in_bfloat16 if smallest else checks.one_f_one_b)
    assert (wrong.devices, wrong.unordered) == ((2, 0), True)
    assert wrong.mismatches[0].leaf == ("ballast" if smallest else "gradients")


def test_a_stage_that_computes_wrongly_is_told_from_its_links():
    def check(context):
        with Links(context, UNEQUAL) as links:
            pipeline = checks.mlp_pipeline(links, ONE_F_ONE_B, 0)
            launch = context.launch

            def spoiling(program, *arguments):
                results, seen = launch(program, *arguments)
                is_hit = program.name.startswith("backward") and program.devices == (2,)
                return jax.tree.map(lambda x: x + is_hit, results), seen

            context.launch = spoiling
            checks.report(context, judging.judged_run(pipeline))

    (wrong,) = wrong_in(check)
    assert (wrong.devices, wrong.unordered) == ((2,), False)


@pytest.mark.slow
def test_the_transformer_is_right_and_each_of_its_sums_and_draws_matters(monkeypatch):
    def is_wrong_with(owner, name, replacement):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, replacement)
            return bool(wrong_in(checks.transformer, stages=((0,), (1,))))

    def other_draw(self, layer, params, saved, grad, sums, seeds, original=runner.Stage.backward):
        return original(self, layer, params, saved, grad, sums, [seed + 1 for seed in seeds])

    def own_norm(self, grads, original=updates.Updates._squares):
        return {stage: parts[:1] * len(parts) for stage, parts in original(self, grads).items()}

    assert not is_wrong_with(transformer, "_STEP", transformer._STEP)
    assert is_wrong_with(updates.Updates, "_summed_across_meshes", lambda self, sums: {})
    assert is_wrong_with(updates.Updates, "_squares", own_norm)
    assert is_wrong_with(runner.Stage, "backward", other_draw)


def test_memory_that_grows_is_noticed(monkeypatch):
    assert not wrong_in(checks.steady_memory)
    kept, launch = [], contexts.CheckContext.launch

    def leaking(self, *arguments):
        kept.append(launch(self, *arguments))
        return kept[-1]

    monkeypatch.setattr(CheckContext, "launch", leaking)
    with pytest.raises(MemoryGrows, match="after each step, device 0 held"):
        wrong_in(checks.steady_memory)


def test_without_cupy_1f1b_is_skipped_and_pipeline_processes_fails(monkeypatch):
    def missing(context):
        raise TransportMissing("no CuPy")

    def events_of(check):
        supervisor = NoSupervisor()
        run_check(CheckContext(machine(), Task(check, ((0,), (1,))), supervisor))
        return supervisor.events

    monkeypatch.setattr(peers, "XlaTransport", missing)
    assert events_of("pipeline.1f1b")[-1] == Skipped("no CuPy")
    with pytest.raises(TransportMissing):
        events_of("pipeline.processes")
