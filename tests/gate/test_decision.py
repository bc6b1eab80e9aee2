"""The gate's decision where jaxcomm could not judge a side, on made-up reports."""

from dataclasses import replace

import pytest

from jaxcomm.bisection.symptoms import Symptom
from jaxcomm.core.causes import finding
from jaxcomm.core.conclusion import Invocation
from jaxcomm.core.costs import Cost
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
    assert [symptom.result_of("1", x, symptom.in_(x)).status for x in sides] == [
        "pass",
        "fail",
        "skip",
    ]


def test_a_failure_that_the_baseline_allowed_is_no_regression():
    report = against_baseline(side("wrong", "compiler-bug"), side("wrong"))
    assert (report.exit_code, report.changed("wrong in both")) == (0, {STEP})


def measured(memory, platform="cpu", *allow, **more):
    result = replace(RESULTS["right"][0], costs=(Cost(scratch=memory << 20),), **more)
    return replace(side("right", *allow), results=(result,), platform=platform)


def test_memory_may_grow_by_a_tenth_or_as_allowed():
    assert decision(measured(100), measured(110)) == (0, "upgrade")
    assert decision(measured(100), measured(111)) == (1, "pin")
    assert decision(measured(100), measured(200, "cpu", "memory-grew:step")) == (0, "upgrade")


def test_programs_that_were_only_compiled_can_fail_but_are_no_reason_to_upgrade():
    old, same, more = (measured(size, comparisons={}, digest=None) for size in (100, 100, 200))
    assert (decision(old, same), decision(old, more)) == ((0, None), (1, "pin"))


@pytest.mark.parametrize(
    ("platform", "cause", "expected"),
    [
        ("gpu", "slower-step", "pin"),
        ("cpu", "slower-step", "upgrade"),
        ("gpu", "slower-compile", "upgrade"),
    ],
)
def test_only_a_slower_step_on_gpus_fails(platform, cause, expected):
    one, slower = measured(1, platform), finding(cause, "so", "warn", checks=(STEP,))
    seen = Evidence(old=one, new=one, workload=compare(one, one), more=(slower,))
    assert decide(Invocation("gate"), seen, "", 0.0).decision == expected


def test_values_that_were_not_compared_give_no_verdict_unless_that_is_allowed():
    old = measured(1, digest="2")
    assert decision(old, measured(1)) == (2, None)
    assert decision(old, measured(1, "cpu", "not-comparable")) == (0, "upgrade")


def test_what_is_wrong_on_both_sides_gives_no_verdict_unless_it_is_the_same():
    def wrong(digest, calls):
        result = replace(RESULTS["wrong"][0], digest=digest, facts={"calls": calls})
        return replace(side("wrong"), results=(result,))

    assert decision(wrong("1", 1), wrong("1", 1)) == (0, "upgrade")
    assert decision(wrong("1", 1), wrong("2", 1)) == (2, None)
    assert decision(wrong("1", 9), wrong("1", 9)) == (2, None)


@pytest.mark.parametrize(("subject", "expected"), [("train.py", (0, "upgrade")), ("", (1, "pin"))])
def test_the_sweep_decides_only_without_code_of_the_user(subject, expected):
    def swept(kind):
        own = side(kind)
        findings = tuple(replace(each, checks=("sweep.0001",)) for each in own.findings)
        results = (replace(own.results[0], id="sweep.0001"),)
        return replace(own, command="sweep", results=results, findings=findings)

    one, sweep = side("right"), compare(swept("right"), swept("wrong"))
    seen = Evidence(subject, one, one, compare(one, one) if subject else None, sweep)
    report = decide(Invocation("gate", strict=True), seen, "", 0.0)
    assert (report.exit_code, report.decision) == expected
    assert "1 generated program regressed" in report.summary


def test_a_program_that_only_fits_now_or_did_not_run_is_no_reason_to_upgrade():
    shapes = measured(1, comparisons={}, digest=None)
    too_large = replace(shapes.results[0], status="fail")
    assert decision(replace(shapes, results=(too_large,)), shapes) == (0, None)
    both = replace(shapes, results=(*shapes.results, replace(RESULTS["right"][0], id="verify.a")))
    assert decision(both, both) == (0, None)


def test_a_new_variant_is_held_against_the_largest_old_one():
    (result,) = (old := measured(1)).results
    more = replace(result, costs=(*result.costs, Cost("other", scratch=1 << 30)))
    assert decision(old, replace(old, results=(more,))) == (1, "pin")
