"""The gate's decision where jaxcomm could not judge a side, on made-up reports."""

from dataclasses import replace

import pytest

from jaxcomm.bisection.symptoms import Symptom
from jaxcomm.core.causes import finding
from jaxcomm.core.conclusion import Invocation
from jaxcomm.core.events import Comparison, Device, Mismatch
from jaxcomm.core.report import Report, Result
from jaxcomm.core.verdict import settle
from jaxcomm.gate.decision import Evidence, decide
from jaxcomm.reports.compare import against_baseline, compare

STEP, LOST = "verify.step", "host.self-test.aot"
MISMATCH = Comparison("result", "exact", (0,), (Mismatch("result", 0, 1, 4, (0,), "1", "0"),))
RESULTS = {
    "right": (Result(STEP, "pass", comparisons={"exact": 1}, digest="1"), None),
    "wrong": (Result(STEP, "fail", comparisons={"exact": 1}, wrong=(MISMATCH,)), "compiler-bug"),
    "not replayed": (Result(STEP, "error", comparisons={"replicas": 1}), "not-replayed"),
    "our error": (Result(STEP, "error"), "internal-error"),
    "unseen": (Result(LOST, "error"), "unsupported-jax"),
}


def side(kind, *allow):
    result, cause = RESULTS[kind]
    findings = (finding(cause, "so", checks=(result.id,)),) if cause else ()
    report = Report(command="verify", devices=(Device("cpu", 0),), allow=allow)
    return settle(replace(report, results=(result,), findings=findings))


def decision(old, new):
    seen = Evidence(old=old, new=new, workload=compare(old, new))
    report = decide(Invocation("gate", allow=new.allow), seen, "", 0.0)
    return report.exit_code, report.decision


def test_a_side_that_is_judged_decides():
    assert decision(side("right"), side("wrong")) == (1, "pin")
    assert decision(side("wrong"), side("right")) == (0, "upgrade")


@pytest.mark.parametrize("is_allowed", [False, True])
@pytest.mark.parametrize("new", ["not replayed", "our error", "unseen"])
@pytest.mark.parametrize("old", ["right", "wrong"])
def test_one_that_is_not_gives_neither_pin_nor_upgrade(old, new, is_allowed):
    allow = [RESULTS[new][1]] * is_allowed
    assert decision(side(old), side(new, *allow)) == (2, None)
    assert against_baseline(side(old), side(new, *allow)).exit_code == 2


def test_bisect_skips_a_release_that_was_not_judged():
    symptom = Symptom("compiler-bug", STEP)
    sides = (side("right"), side("wrong"), side("our error", "internal-error"))
    assert [symptom.result_of("1", each).status for each in sides] == ["pass", "fail", "skip"]


def test_a_failure_that_the_baseline_allowed_is_no_regression():
    report = against_baseline(side("wrong", "compiler-bug"), side("wrong"))
    assert (report.exit_code, report.changed("wrong in both")) == (0, {STEP})
