"""The judge of a command's calls, on events as several processes would send them."""

import numpy as np
import pytest

from jaxcomm.core.events import Comparison, Mismatch, Outcome
from jaxcomm.core.node import Machine
from jaxcomm.device import sketch
from jaxcomm.verification.command import between
from jaxcomm.verification.command.results import CommandJudge, WatchedCall
from jaxcomm.verification.events import HeldShard, ProgramCall

WEIGHTS = np.random.default_rng(0).standard_normal(4096, np.float32)
RIGHT = Comparison("result", "exact", (0, 1), ())


def call(process, step, *events):
    began = ProgramCall("step", step, step, process)
    return WatchedCall(began, f"pid {process}", [Outcome((RIGHT, *events))])


def holding(process, **leaves):
    """On GPUs, replicas of floating-point values may round differently."""
    kept = ((sketch.kept(name, x, step=1), x.dtype.kind == "f") for name, x in leaves.items())
    return call(process, 1, *(HeldShard(leaf, "", process, rounds, True) for leaf, rounds in kept))


@pytest.mark.parametrize(
    ("factor", "count", "status", "words"),
    [
        (1, 7, "pass", ""),
        (1 + 1e-6, 7, "warn", "the replicas of w differ between processes"),
        (1.5, 7, "fail", "w"),
        (np.nan, 7, "fail", "w"),
        (1 + 1e-6, 8, "fail", "count"),
    ],
)
def test_replicas_in_two_processes_may_differ_by_rounding_only(factor, count, status, words):
    judge = CommandJudge()
    judge.take(holding(0, w=WEIGHTS, count=np.int32([7])))
    at_once = judge.take(holding(1, w=WEIGHTS * np.float32(factor), count=np.int32([count])))
    assert any(isinstance(event, Comparison) for event in at_once) == (status == "fail")
    (judged,) = judge.judged(Machine())
    assert judged.result.status == status
    if status == "fail":
        assert (judged.findings[0].cause, judged.result.wrong[0].what) == (
            "missing-reduction",
            words,
        )
    else:
        assert words in judged.result.detail


def test_a_long_run_takes_bounded_memory_and_its_late_failure_counts(monkeypatch):
    monkeypatch.setattr(between, "MOST_SHARDS", 50)
    judge = CommandJudge()
    for step in range(1, 2000):
        judge.take(call(0, step, HeldShard(sketch.kept("w", WEIGHTS[:2], step=step), "", 0, 0, 0)))
    wrong = Comparison("result", "exact", (0, 1), (Mismatch("result", 1, 1, 4, (0,), "1", "0"),))
    judge.take(call(0, 2000, wrong))
    assert (len(judge.calls), len(judge._between["verify.step"].held)) == (201, 50)
    (judged,) = judge.judged(Machine())
    assert (judged.result.status, judged.findings[0].evidence[0]) == (
        "fail",
        "at call 2,000 of the function",
    )
