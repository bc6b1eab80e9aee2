"""--junitxml, --prometheus, --summary and --html, read back as their users would; and report."""

import json
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from junitparser import Error, Failure, JUnitXml
from prometheus_client.parser import text_string_to_metric_families

from jaxcomm.core.causes import finding
from jaxcomm.core.events import Measurement
from jaxcomm.core.report import Cure, Result
from tests.command import LIMIT, as_run, check, jaxcomm
from tests.stand_ins import cluster
from tests.stand_ins.simulated_nodes import SimulatedNodes, node_report

ODD = '<b id="odd">&"\\\x1b[31m\x00\ud800\n{{ 7 * 7 }}]]>'


def outputs(folder):
    return [
        f"--{option}={folder / name}"
        for option, name in (("html", "r.html"), ("junitxml", "r.xml"), ("prometheus", "r.prom"))
    ]


def junit(folder):
    (suite,) = JUnitXml.fromfile(str(folder / "r.xml"))
    return {case.name: case.result for case in suite}


def metrics(folder):
    families = text_string_to_metric_families((folder / "r.prom").read_text())
    return {family.name: family.samples for family in families}


def in_chromium(folder):
    """The page as a browser has built it. The browser has no network at all."""
    cluster.require("chromium")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={folder / 'profile'}"]
    with cluster.Namespace() as space:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        browser = space.start(
            shutil.which("chromium"), *flags, "--dump-dom", (folder / "r.html").as_uri(), **pipes
        )
        return browser.communicate(timeout=LIMIT)[0]


def save(folder, reports):
    for name, report in reports.items():
        (folder / f"{name}.json").write_text(report.to_json())
    return [folder / f"{name}.json" for name in reports]


def report_of(*paths):
    done = jaxcomm("report", *paths, "--json", "-")
    return as_run(done.returncode, done.stdout, done.stderr)


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hung")
    fault = ("--inject", "hang,link=1-2,unless=NCCL_P2P_DISABLE=1", "--timeout", 2)
    only = ("--only", "copy.pairs", "--only", "ordinal.executable", "--devices", 4)
    done = check(*only, *fault, *outputs(folder))
    (folder / "r.json").write_text(json.dumps(done.report))
    return folder


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    folder, report = tmp_path_factory.mktemp("odd"), node_report(ODD)
    found = finding(
        "hang", ODD, evidence=(ODD,), nodes=(ODD,), cure=Cure({ODD: ODD}, True), checks=(ODD,)
    )
    report = replace(
        report,
        verdict="fail",
        summary=ODD,
        results=(Result(ODD, "fail", ODD),),
        findings=(found, found),
        devices=tuple(replace(device, model=ODD) for device in report.devices),
        measurements=(Measurement("send", ODD, (0, 1), 1024, 1e-6, 1e-6, 0),),
    )
    done = jaxcomm("report", *save(folder, {"r": report}), *outputs(folder), "--summary")
    (folder / "summary").write_text(done.stdout)
    return folder


@pytest.mark.slow
def test_a_hang_shows_in_junit_and_prometheus_with_its_cause(hung):
    cases = junit(hung)
    assert cases["ordinal.executable"] == []
    (failure,) = cases["copy.pairs"]
    assert (type(failure), failure.type) == (Failure, "hang")
    assert "NCCL_P2P_DISABLE=1" in failure.text
    found = metrics(hung)
    assert all(name.startswith("jaxcomm_") for name in found)
    assert [sample.value for sample in found["jaxcomm_ok"]] == [0]
    assert [(s.labels["cause"], s.labels["links"]) for s in found["jaxcomm_finding"]] == [
        ("hang", "1-2")
    ]


@pytest.mark.slow
def test_the_page_of_a_hang_leads_with_the_verdict_and_the_cure(hung):
    page = in_chromium(hung).partition("<body>")[2]
    parts = (
        "FAIL",
        "link 1-2 hangs",
        'class="cure">export NCCL_P2P_DISABLE=1',
        "Devices",
        'class="map"',
        'class="timeline"',
        "Stack and log",
    )
    assert [page.index(part) for part in parts] == sorted(page.index(part) for part in parts)
    assert page.count('<td class="fail">✗</td>') == 2
    assert not re.search(r"<script|<link|\bsrc=|url\(|@import", (hung / "r.html").read_text())


@pytest.mark.slow
def test_a_saved_report_renders_the_same_again(hung, tmp_path):
    done = jaxcomm("report", hung / "r.json", *outputs(tmp_path), "--summary")
    assert (done.returncode, done.stdout) == (
        1,
        "jaxcomm FAIL: hang on link 1-2; cure: NCCL_P2P_DISABLE=1\n",
    )
    for name in ("r.html", "r.xml", "r.prom"):
        assert (tmp_path / name).read_text() == (hung / name).read_text()


def test_a_deadline_keeps_the_names_and_cannot_read_as_a_pass(tmp_path):
    check("--only", "shard.data", "--deadline", 0.01, *outputs(tmp_path))
    cases = junit(tmp_path)
    assert "shard.data" in cases
    assert isinstance(cases["jaxcomm.verdict"][0], Error)
    assert metrics(tmp_path)["jaxcomm_ok"][0].value == 0


def test_foreign_text_stays_text_for_machines(odd):
    shown = '<b id="odd">&"\\\\x1b[31m'
    assert any(name.startswith(shown) for name in junit(odd))
    (sample,) = metrics(odd)["jaxcomm_finding"]
    assert sample.labels["nodes"].startswith(shown)
    assert re.fullmatch("[ -~]{1,80}\n", (odd / "summary").read_text())


@pytest.mark.slow
def test_foreign_text_stays_text_in_a_browser(odd):
    page = in_chromium(odd)
    assert '<b id="odd">' not in page
    assert "&lt;b id=" in page
    assert "{{ 7 * 7 }}" in page


def test_merging_shows_the_node_that_failed_and_the_outliers(tmp_path):
    reports = {name: node_report(name) for name in "abcde"}
    wrong = finding("wrong-result", "device 3 gives wrong values", devices=(3,))
    failed = (Result("shard.data", "fail", "wrong"),)
    reports["b"] = replace(reports["b"], verdict="fail", findings=(wrong,), results=failed)
    reports["c"] = replace(reports["c"], environment={"NCCL_P2P_DISABLE": "1"})
    for name, report in reports.items():
        seconds = 9.0 if name == "d" else 1.0
        timed = (Measurement("all-reduce", "XLA", (0, 1), 1 << 20, seconds, seconds, 0),)
        reports[name] = replace(report, measurements=timed)
    done = report_of(*save(tmp_path, reports), *outputs(tmp_path))
    assert (done.code, done.report["summary"]) == (1, "1 of 5 nodes failed")
    assert [(f["cause"], f["nodes"], f["devices"]) for f in done.findings] == [
        ("wrong-result", ["b"], [11]),
        ("slow", ["d"], []),
        ("node-drift", ["c"], []),
    ]
    assert done.results["shard.data"]["detail"] == "on b: wrong"
    assert [sample.value for sample in metrics(tmp_path)["jaxcomm_node_ok"]].count(0) == 1


@pytest.mark.parametrize("option", ["--html", "--json"])
def test_an_option_without_its_file_name_does_not_swallow_the_first_report(tmp_path, option):
    reports = {name: node_report(name) for name in "abc"}
    paths = save(tmp_path, reports)
    done = jaxcomm("report", option, *paths)
    assert (done.returncode, paths[0].read_text()) == (2, reports["a"].to_json())
    assert "be an input" in done.stderr
    for _ in range(2):
        assert jaxcomm("report", option, tmp_path / f"all.{option[2:]}", *paths).returncode == 0


def test_whole_clusters_merge_without_passing_for_nodes(tmp_path):
    racks = {"two": SimulatedNodes(2).check(), "three": SimulatedNodes(3).check()}
    done = report_of(*save(tmp_path, racks))
    assert (done.code, done.report["summary"], done.findings) == (0, "all 2 reports passed", [])
    assert done.report["nodes"][0]["name"] == "the cluster of two.json"


def test_a_node_without_a_verdict_or_without_its_gpus_spoils_the_whole(tmp_path):
    good = node_report("a")
    assert report_of(*save(tmp_path, {"a": good, "b": good})).code == 0
    assert report_of(*save(tmp_path, {"a": good, "b": replace(good, verdict="error")})).code == 2
    done = report_of(*save(tmp_path, {"a": good, "b": replace(good, platform="cpu")}))
    assert (done.code, done.findings[0]["cause"]) == (1, "missing-gpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:900], "cut short"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "newer"),
    ],
)
def test_an_unreadable_report_gets_one_line(tmp_path, change, message):
    (tmp_path / "r.json").write_text(change(node_report("a").to_json()))
    done = jaxcomm("report", tmp_path / "r.json")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


def test_two_outputs_cannot_share_a_place(tmp_path):
    for options in (
        ("--json", "-", "--summary"),
        ("--json", tmp_path / "a", "--html", tmp_path / "a"),
    ):
        done = jaxcomm("check", *options)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)


def test_a_lost_gpu_keeps_its_identity_in_a_merged_report(tmp_path):
    whole, lost = node_report("a"), finding("gpu-lost", "lost", devices=(7,), checks=("host.gpus",))
    short = replace(whole, verdict="fail", devices=whole.devices[:7], findings=(lost,))
    report = report_of(*save(tmp_path, {"a": short, "b": node_report("b")})).report
    assert [report["gpus"][n]["uuid"] for n in report["findings"][0]["devices"]] == ["GPU-a-7"]
    assert [gpu["uuid"] for gpu in report["gpus"][:15]] == [d["uuid"] for d in report["devices"]]
