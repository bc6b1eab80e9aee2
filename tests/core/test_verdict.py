"""The one function that gives verdicts, and --allow."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcomm.core import causes
from jaxcomm.core.causes import finding
from jaxcomm.core.errors import UsageError, call_users, is_own_failure, optional
from jaxcomm.core.report import Report, Result
from jaxcomm.core.speed import shares_of_usual
from jaxcomm.core.verdict import is_allowed, require_allowance, settle
from jaxcomm.device.compat import internals
from tests.command import ROOT

PROVED = Result("verify.step", "pass", comparisons={"exact": 1})
SLIP = finding("mesh-dependent", "4 times", "warn", checks=("verify.step",), axis="data")
WRONG = finding("compiler-bug", "wrong", checks=("verify.eval",))
OURS = finding("internal-error", "ours", checks=("verify.eval",))


def settled(results, findings=(), **asked):
    return settle(
        Report(command="verify", results=tuple(results), findings=tuple(findings), **asked)
    )


@pytest.mark.parametrize(
    ("results", "findings", "verdict"),
    [
        ([PROVED], [], "pass"),
        ([replace(PROVED, status="warn")], [SLIP], "warn"),
        ([], [], "error"),
        ([Result("verify.step", "skip")], [], "error"),
        ([Result("verify.step", "warn")], [SLIP], "error"),
        ([Result("verify.step", "warn", comparisons={"replicas": 3})], [SLIP], "error"),
        ([Result("host.devices", "pass")], [], "error"),
        ([PROVED, Result("verify.eval", "error")], [], "error"),
        ([PROVED], [OURS], "error"),
        ([PROVED], [WRONG], "fail"),
        ([Result("verify.step", "error"), Result("verify.eval", "fail")], [OURS], "fail"),
    ],
)
def test_exit_0_needs_evidence_and_what_is_wrong_outweighs_what_is_unknown(
    results, findings, verdict
):
    assert settled(results, findings).verdict == verdict


def test_a_failure_does_not_count_what_was_skipped_as_passed():
    failed, skipped = Result("verify.eval", "fail"), Result("verify.init", "skip")
    assert settled([PROVED, failed], [WRONG]).summary == "1 of 2 cases failed"
    assert settled([PROVED, failed, skipped], [WRONG]).summary == "1 of 3 cases failed, 1 skipped"


def test_strict_forbids_a_warning_unless_it_is_allowed():
    results = [replace(PROVED, status="warn")]
    refused = settled(results, [SLIP], strict=True)
    assert (refused.exit_code, refused.findings[0].allow_with) == (
        1,
        "--allow mesh-dependent:step:data",
    )
    allowed = settled(results, [SLIP], strict=True, allow=("mesh-dependent:step:data",))
    assert (allowed.verdict, allowed.findings[0].allowed) == ("pass", True)
    assert "1 finding allowed" in allowed.summary


@pytest.mark.parametrize(
    ("allowance", "covers"),
    [
        ("mesh-dependent", True),
        ("mesh-dependent:step", True),
        ("mesh-dependent:verify.step", True),
        ("mesh-dependent:st*", True),
        ("mesh-dependent::data", True),
        ("mesh-dependent:eval", False),
        ("mesh-dependent:step:model", False),
        ("not-sharded", False),
    ],
)
def test_an_allowance_covers_only_what_it_names(allowance, covers):
    assert is_allowed(SLIP, [allowance]) == covers


def test_a_finding_of_two_checks_needs_an_allowance_for_each():
    both = replace(WRONG, checks=("verify.step", "verify.eval"))
    assert not is_allowed(both, ["compiler-bug:step"])
    assert is_allowed(both, ["compiler-bug:step", "compiler-bug:eval"])


def test_allowing_what_left_no_verdict_makes_no_evidence():
    unknown = Result("verify.eval", "error")
    assert settled([unknown], [OURS], allow=("internal-error",)).verdict == "error"
    assert settled([PROVED, unknown], [OURS], allow=("internal-error",)).verdict == "pass"


def test_a_misspelt_cause_is_refused():
    with pytest.raises(UsageError, match="'mixed-gpus' is not a cause"):
        require_allowance("mixed-gpus:step")


CAUSE = st.sampled_from([cause.id for cause in causes.CAUSES])
CHECK = st.sampled_from(["verify.a", "verify.b"])
RESULT = st.builds(
    Result,
    CHECK,
    st.sampled_from(["warn", "fail", "skip", "error"]),
    comparisons=st.sampled_from([{}, {"replicas": 1}]),
)
SEVERITY = st.sampled_from(["fail", "warn", "info"])
FINDING = st.builds(finding, CAUSE, st.just("so"), SEVERITY, checks=st.tuples(CHECK))


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(RESULT, max_size=2), st.lists(FINDING, max_size=3), st.booleans())
def test_no_allowance_passes_a_run_that_compared_nothing(results, findings, strict):
    report = settled(results, findings, strict=strict, allow=tuple(f.cause for f in findings))
    assert report.exit_code and settle(report) == report


def test_no_other_module_gives_a_report_its_verdict():
    sources = {path.name: path.read_text() for path in (ROOT / "jaxcomm").glob("**/*.py")}
    setting = re.compile(r"(Report\(|replace\(\s*(report|new|old|saved)\b)[^()]*\bverdict=")
    assert [name for name, text in sources.items() if setting.search(text)] == ["verdict.py"]


def raised_by(function, *arguments):
    with pytest.raises(Exception) as caught:
        function(*arguments)
    return caught.value


def test_an_exception_is_ours_only_if_our_code_slipped():
    assert is_own_failure(raised_by(shares_of_usual, {"a": 1.0, "b": None}))
    assert not is_own_failure(raised_by(require_allowance, "nothing"))
    assert not is_own_failure(raised_by(call_users, lambda: {}["key"]))
    assert not is_own_failure(raised_by(call_users, lambda: None, "one argument too many"))


@pytest.mark.parametrize("place", [("jax.lax", "gone"), ("jax._src.gone", "name")])
def test_so_is_a_name_that_jax_has_removed(place):
    assert is_own_failure(raised_by(internals._find, *place))


def test_an_optional_step_does_not_hide_a_failure_of_ours():
    seen = []
    with optional(seen.append):
        call_users(lambda: 1 / 0)
    assert [type(error) for error in seen] == [ZeroDivisionError]
    with pytest.raises(TypeError), optional():
        shares_of_usual({"a": 1.0, "b": None})
