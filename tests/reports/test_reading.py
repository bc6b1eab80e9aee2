"""What the text and the page put first, fold away, or refuse to claim."""

from jaxcomm.core.causes import finding
from jaxcomm.core.costs import Cost, CostChange
from jaxcomm.core.report import Change, Changes, Report, Result
from jaxcomm.reports.render import charts, costs, html, lines


def test_a_time_gets_a_percentage_only_if_a_finding_confirms_it():
    old, new = (Cost("f", compile_seconds=seconds) for seconds in (1.0, 3.0))
    changes = Changes(results=(), settings=(), costs=(CostChange("verify.f", old, new),))

    def said(*findings):
        ((_, figures),) = costs.rows(Report(changes=changes, findings=findings))
        return figures[2].text.partition("(")[2]

    assert said() == "may be noise)"
    assert said(finding("slower-compile", "", checks=("verify.f",))) == "+200%)"


def test_a_result_that_failed_within_its_bound_shows_no_margin():
    rows = [("right", "pass", 0.5), ("slip", "fail", 0.5), ("wrong", "fail", 33.0)]
    results = [Result(id_, status, error=error, bound=1.0) for id_, status, error in rows]
    assert [margin.check for margin in charts.margins(results)] == ["wrong", "right"]
    assert "33 times" in html.render(Report(results=tuple(results)))


def test_generated_programs_are_set_apart_from_the_users():
    own = Change("verify.f", "identical", "pass", "pass")
    generated = Change("chain.0001", "newly wrong", "pass", "fail")
    text = "\n".join(map(lines.as_text, lines.changes(Changes((generated, own), ()))))
    assert text.endswith("1 identical\n      1 newly wrong among generated programs: chain.0001")
    found = finding("compiler-bug", "theirs", "info", checks=("chain.0001",))
    page = html.render(Report(command="gate", findings=(found,)))
    assert page.index("1 finding in generated programs") < page.index("theirs")


def test_checks_that_were_skipped_for_one_reason_share_a_row():
    results = tuple(Result(id_, "skip", "not run") for id_ in ("shard.data", "copy.pairs"))
    page = html.render(Report(results=results))
    assert (page.count("not run"), "shard.data, copy.pairs" in page) == (1, True)
