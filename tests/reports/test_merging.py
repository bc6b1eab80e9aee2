"""A merge says that all nodes passed only if each of them did, just now, in the same checks."""

import shutil
from dataclasses import replace

import pytest

from jaxcomm.core.report import Result
from jaxcomm.reports import standing
from jaxcomm.reports.merge import merge_saved
from tests.command import ROOT, jaxcomm
from tests.reports.test_formats import metrics, report_of
from tests.stand_ins.simulated_nodes import node_report

SAMPLES = ROOT / "tests" / "samples" / "merging"
PASS = SAMPLES / "pass.json"


def test_a_failure_that_a_baseline_excused_fails_its_node(tmp_path):
    assert report_of(SAMPLES / "excused.json").code == 0
    done = report_of(PASS, SAMPLES / "excused.json", "--prometheus", tmp_path / "r.prom")
    assert (done.code, done.report["summary"]) == (1, "1 of 2 nodes failed")
    assert done.blamed[0] == ("wrong-result", [9], [])
    assert [sample.value for sample in metrics(tmp_path)["jaxcomm_node_ok"]] == [1, 0]


@pytest.mark.parametrize(
    ("name", "why"), [("stale_host_only", "no program ran"), ("empty", "nothing was tested")]
)
def test_a_node_that_ran_no_program_has_no_verdict(name, why):
    done = report_of(PASS, SAMPLES / f"{name}.json")
    assert (done.code, done.report["summary"]) == (2, "1 of 2 nodes gave no verdict")
    assert why in done.findings[0]["summary"]


def test_a_report_without_results_has_no_verdict():
    done = report_of(SAMPLES / "empty.json")
    assert (done.code, done.report["summary"]) == (2, "nothing was tested")


@pytest.mark.parametrize("status", ["skip", "error"])
def test_a_verdict_is_no_better_than_its_results(status):
    report = replace(node_report("a"), results=(Result("shard.data", status),))
    assert standing.alone(report).exit_code == 2


def test_one_report_counts_once_under_any_name(tmp_path):
    shutil.copy(PASS, tmp_path / "copy.json")
    (tmp_path / "link.json").symlink_to(PASS)
    again = (f"{SAMPLES}/./pass.json", tmp_path / "copy.json", tmp_path / "link.json")
    done = report_of(PASS, *again)
    assert (done.code, done.report["verdict"], done.report["nodes"]) == (0, "warn", [])
    assert "is the same report as" in done.text
    assert report_of(PASS, PASS, "--strict").code == 1


def merged(a=(), b=()):
    now = {"started": "2026-01-09T12:00:00+00:00"}
    changes = {"a": now | dict(a), "b": now | dict(b)}
    report = merge_saved({name: replace(node_report(name), **c) for name, c in changes.items()})
    return report.verdict, report.summary


def test_an_old_report_and_a_partial_one_are_pointed_out():
    assert merged(b={"started": "2026-01-09T01:00:00+00:00"}) == ("pass", "all 2 nodes passed")
    verdict, summary = merged(b={"started": "2026-01-02T01:00:00+00:00"})
    assert verdict == "warn" and "of b is older than the newest, by up to 7 days" in summary
    fewer = tuple(result for result in node_report("b").results if result.id != "copy.pairs")
    assert merged(b={"results": fewer}) == (
        "warn",
        "none of 2 nodes failed, but b did not run copy.pairs, as other nodes did",
    )


def test_the_hosts_rules_alone_pass_only_in_an_inventory():
    rules = {"results": (Result("host.packages", "pass"),)}
    assert merged(rules, rules)[0] == "warn"
    inventory = rules | {"command": "inventory"}
    assert merged(inventory, inventory) == ("pass", "all 2 nodes passed")


def test_two_runs_on_one_node_are_not_two_nodes():
    again = {"hostname": "a", "gpus": node_report("a").gpus}
    assert merged(b=again) == ("pass", "all 2 reports passed, from 1 host")
    assert merged(b={"hostname": "a"}) == ("pass", "all 2 nodes passed")


def test_gaps_beyond_those_shown_are_counted():
    gaps = tuple(f"Gap {number}." for number in range(23))
    report = merge_saved({"a": replace(node_report("a"), not_tested=gaps), "b": node_report("b")})
    assert report.not_tested[-1].startswith("And 3 more")


@pytest.mark.parametrize(
    "words",
    [
        "check --only nothing --prometheus r.prom",
        "check --level huge --prometheus=r.prom",
        "check --flagfile flags --bogus",
        "check --flagfile absent --prometheus r.prom",
        "report absent.json --prometheus r.prom",
    ],
)
def test_a_refused_run_withdraws_the_last_runs_metrics(tmp_path, words):
    (tmp_path / "flags").write_text("--prometheus=r.prom\n")
    jaxcomm("report", PASS, "--prometheus", tmp_path / "r.prom")
    assert metrics(tmp_path)["jaxcomm_ok"][0].value == 1
    done = jaxcomm(*words.split(), cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    found = metrics(tmp_path)
    assert found["jaxcomm_ok"][0].value == 0
    assert [s.labels["verdict"] for s in found["jaxcomm_verdict"] if s.value] == ["error"]


def test_an_output_that_cannot_be_saved_leaves_this_runs_metrics(tmp_path):
    failed = ROOT / "tests" / "samples" / "format1" / "check.json"
    done = jaxcomm("report", failed, "--html", "/dev/full", "--prometheus", tmp_path / "r.prom")
    assert (done.returncode, metrics(tmp_path)["jaxcomm_finding"][0].labels["cause"]) == (2, "hang")
