"""jaxcomm compare, and --baseline."""

import json
from dataclasses import replace

import pytest

from jaxcomm.core.causes import finding
from jaxcomm.core.report import Report, Result
from tests.cases import UNREDUCED, run, write_case
from tests.command import check, jaxcomm

RIGHT = Result("verify.a", "pass", seconds=1.0, comparisons={"exact": 1}, digest="1")
OLD = Report(command="verify", verdict="pass", results=(RIGHT,), versions={"jax": "1"})


def save(folder, name, report):
    path = folder / name
    path.write_text(report.to_json() if isinstance(report, Report) else json.dumps(report))
    return path


def compare(folder, old, new, *options):
    return run("compare", save(folder, "old.json", old), save(folder, "new.json", new), *options)


def kinds(done):
    return {change["id"]: change["kind"] for change in done.report["changes"]["results"]}


def test_each_kind_of_change_is_told_and_only_regressions_fail(tmp_path):
    table = {
        "identical": ({}, {}),
        "values not compared": ({}, {"digest": "2"}),
        "fixed": ({"status": "fail"}, {}),
        "wrong in both": ({"status": "fail"}, {"status": "fail"}),
        "new": (None, {}),
        "not run": ({"status": "skip"}, {"status": "skip"}),
    }
    old, new = (
        tuple(replace(RIGHT, id=k, **v[side]) for k, v in table.items() if v[side] is not None)
        for side in (0, 1)
    )
    done = compare(
        tmp_path, replace(OLD, results=old), replace(OLD, results=new, versions={"jax": "2"})
    )
    assert (done.code, kinds(done)) == (0, {kind: kind for kind in table})
    assert "jax: 1 -> 2" in done.text


@pytest.mark.parametrize(
    ("status", "kind"),
    [("fail", "newly wrong"), ("skip", "vanished"), ("error", "vanished"), (None, "vanished")],
)
def test_a_result_that_is_no_longer_right_is_a_regression(tmp_path, status, kind):
    results = (replace(RIGHT, status=status),) if status else ()
    done = compare(tmp_path, OLD, replace(OLD, results=results))
    assert (done.code, kinds(done), done.statuses) == (1, {RIGHT.id: kind}, {RIGHT.id: "fail"})
    assert done.findings[0]["checks"] == [RIGHT.id]


def test_slower_bigger_and_other_collectives_are_noted_but_noise_is_not(tmp_path):
    def report(seconds, memory, collective):
        facts = {"memory": {"fn": memory}, "collectives": {"fn": [collective]}}
        return replace(OLD, results=(replace(RIGHT, seconds=seconds, facts=facts),))

    old = report(1.0, 1 << 20, "all-reduce")
    assert compare(tmp_path, old, report(2.5, (1 << 20) + 9000, "all-reduce")).findings == []
    done = compare(tmp_path, old, report(9.0, 1 << 21, "all-gather"))
    notes = done.report["changes"]["results"][0]["notes"]
    assert [note.partition(":")[0] for note in notes] == ["collectives changed", "slower", "bigger"]
    assert (done.code, done.report["verdict"]) == (0, "warn")
    assert compare(tmp_path, old, report(9.0, 1, "all-reduce"), "--strict").code == 1


@pytest.mark.parametrize(
    ("old", "reason"),
    [
        (replace(OLD, command="sweep"), "of sweep"),
        (replace(OLD, seed=4), "seed differs"),
        (replace(OLD, platform="gpu"), "platform differs"),
        (replace(OLD, results=()), "holds no result"),
        (replace(OLD, findings=(finding("interrupted", ""),)), "was interrupted"),
        ({"format": 2}, "newer jaxcomm"),
        ([], "not a report"),
        ({"format": 1, "verdict": "pass", "results": [3]}, "damaged"),
    ],
)
def test_what_cannot_be_compared_is_refused_with_the_reason(tmp_path, old, reason):
    done = jaxcomm("compare", save(tmp_path, "old.json", old), save(tmp_path, "new.json", OLD))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert reason in done.stderr


def test_a_baseline_excuses_what_was_wrong_and_catches_what_is_new(tmp_path):
    case = write_case(tmp_path, "case", UNREDUCED)
    right = save(tmp_path, "right.json", run("verify", case).report)
    regressed = run("verify", case, "--baseline", right, env={"WRONG": 1})
    assert (regressed.code, regressed.blamed) == (1, [("missing-reduction", [], [])])
    assert "FAIL: 1 regression" in regressed.text
    known = run(
        "verify",
        case,
        "--baseline",
        save(tmp_path, "wrong.json", regressed.report),
        env={"WRONG": 1},
    )
    assert (known.code, kinds(known)) == (0, {"verify.case": "wrong in both"})


@pytest.mark.slow
def test_two_runs_of_check_are_identical_until_a_device_fails(tmp_path):
    options = ("--only", "shard.moe", "--devices", 2, "--no-diagnose")
    first = check(*options)
    assert first.results["shard.moe"]["digest"]
    old = save(tmp_path, "old.json", first.report)
    assert kinds(check(*options, "--baseline", old)) == {"shard.moe": "identical"}
    broken = check(*options, "--baseline", old, "--inject", "scale,device=1")
    assert (broken.code, kinds(broken)) == (1, {"shard.moe": "newly wrong"})


def test_more_wrong_leaves_and_a_new_broken_case_do_not_pass_quietly(tmp_path):
    def with_facts(status, **facts):
        return replace(OLD, results=(replace(RIGHT, status=status, facts=facts),))

    old, new = (with_facts("fail", **{"wrong leaves": each}) for each in (["a"], ["a", "b"]))
    assert compare(tmp_path, old, new).code == 1
    assert (
        compare(tmp_path, OLD, replace(OLD, results=(RIGHT, Result("verify.b", "error")))).code == 2
    )


@pytest.mark.parametrize(("level", "code"), [("quick", 0), ("full", 1)])
def test_a_check_that_has_left_the_quick_level_has_not_vanished_from_it(tmp_path, level, code):
    kept, moved = (replace(RIGHT, id=id_) for id_ in ("shard.data", "pipeline.processes"))
    old = replace(OLD, command="check", level=level, results=(kept, moved))
    assert compare(tmp_path, old, replace(old, results=(kept,))).code == code
