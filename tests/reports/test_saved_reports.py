"""Reports that a release has saved must open, whole, in every later one. Never edit the samples."""

import json

import pytest

from tests.command import ROOT, as_run, jaxcomm
from tools.schema import schema

SAVED = sorted((ROOT / "tests" / "samples").glob("format*/*.json"))


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_it_opens_whole_and_renders(path):
    saved = json.loads(path.read_text())
    formats = [f"--{option}=/dev/null" for option in ("html", "junitxml", "markdown", "prometheus")]
    done = jaxcomm("report", path, "--json", "-", *formats)
    run = as_run(done.returncode, done.stdout, done.stderr)
    assert run.code == {"pass": 0, "warn": 0, "fail": 1}[saved["verdict"]]
    assert holds(run.report, saved)


def test_there_is_a_sample_of_every_command():
    commands = {json.loads(path.read_text())["command"] for path in SAVED}
    assert commands == {
        "check",
        "inventory",
        "bandwidth",
        "verify",
        "sweep",
        "compare",
        "bisect",
        "explain",
    }


def test_the_schema_is_that_of_the_records():
    assert (ROOT / "docs" / "report.schema.json").read_text() == schema()
