"""A sweep against a baseline that lacks some of its programs."""

from dataclasses import replace

from jaxcomm.core.causes import finding
from jaxcomm.core.report import Report, Result
from jaxcomm.reports.compare import against_baseline, compare


def sweep(statuses):
    results = [Result(id_, each, comparisons={"exact": 1}) for id_, each in statuses.items()]
    failed = [result.id for result in results if result.status == "fail"]
    findings = [finding("compiler-bug", id_, checks=(id_,)) for id_ in failed]
    return Report(command="sweep", verdict="fail", results=tuple(results), findings=tuple(findings))


SHORT = {"regression.old": "fail", "sweep.0000": "pass"}
LATER = {"regression.later": "fail", "chain.0000": "pass", "chain.0001": "fail"}


def test_a_failure_that_it_does_not_hold_is_no_regression_and_no_pass():
    old, new = sweep(SHORT), sweep(SHORT | LATER)
    report = against_baseline(old, new)
    assert (report.verdict, report.results) == ("error", new.results)
    assert [found.summary for found in report.findings] == [
        "the baseline does not hold regression.later, chain.0001, which failed",
        "as in the baseline: regression.old",
        "not in the baseline: regression.later",
        "not in the baseline: chain.0001",
    ]
    assert compare(old, new).verdict == "error"
    assert against_baseline(replace(report, changes=None), new).verdict == "pass"
    assert against_baseline(old, sweep(SHORT | {"chain.0000": "pass"})).verdict == "pass"


def test_what_it_holds_still_regresses():
    for old, more in (
        (SHORT, {"sweep.0000": "fail"}),
        (SHORT | {"regression.later": "fail", "chain.0001": "pass"}, {}),
    ):
        assert compare(sweep(old), sweep(SHORT | LATER | more)).summary == "1 regression"
