"""Bad options and broken installations."""

import pytest

from jaxcomm.cli.main import main
from jaxcomm.core.report import Report
from tests.command import check, jaxcomm, site


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name a command"),
        ("check --bogus", "unrecognized arguments: --bogus"),
        ("check --level huge", "invalid choice: 'huge'"),
        ("check --only nothing*", "--only 'nothing*' matches no check"),
        ("check --only shard", "try shard.*"),
        ("check --skip nothing", "--skip 'nothing' matches no check"),
        ("check --skip *", "leaves no check"),
        ("bandwidth -b 2M -e 1M", "-b must not be larger than -e"),
        ("bandwidth -e lots", "'lots' is not a size"),
        ("check --soak soon", "not a duration"),
        ("check --soak 0", "--soak must be a positive"),
        ("check --logs /dev/null/logs", "cannot keep logs"),
        ("bandwidth -f 1", "-f must be from 2"),
        ("check --devices 0", "--devices must be a whole number from 1"),
        ("check --timeout nan", "--timeout must be a positive number"),
        ("check --deadline 0", "--deadline must be a positive number"),
        ("check --allow mixed", "'mixed' is not a cause"),
        ("check --seed -1", "--seed must be a whole number"),
        ("check --inject melt,device=1", "the kind must be one of bitflip"),
        ("check --inject nan", "give a target"),
        ("check --inject nan,link=2-2", "two different devices"),
        ("check --inject nan,device=1,unless=X", "unless=VAR=VALUE"),
        ("check --inject nan,device=8 --platform cpu", "there is no device 8"),
        ("check --inject nan,link=1-9999", "there is no device 9999"),
        ("check --platform cpu --expect-gpus 2", "cannot be met"),
        ("check --json /no/such/folder/report.json", "No such file or directory"),
        ("check --json /", "names a folder"),
        ("check --flagfile /no/such/flags", "--flagfile"),
        ("check --only \x1b[2J", "\\x1b[2J"),
    ],
)
def test_bad_usage_gets_one_line(capfd, arguments, message):
    status, said = main(arguments.split()), capfd.readouterr()
    assert (status, said.out) == (2, "")
    (line,) = said.err.splitlines()
    assert line.startswith("jaxcomm: ") and message in line


def test_a_refused_run_keeps_the_old_report(tmp_path):
    path = tmp_path / "report.json"
    path.write_text("old")
    assert jaxcomm("check", "--only", "nothing", "--json", path).returncode == 2
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_report_replaces_the_old_file_in_one_step(tmp_path):
    path = tmp_path / "report.json"
    path.write_text(old := Report().to_json())
    with path.open() as reader:
        assert jaxcomm("check", "--list", "--json", path).returncode == 0
        assert reader.read() == old
    assert list(tmp_path.iterdir()) == [path]
    assert "shard.data" in path.read_text()


def test_options_may_come_from_a_flagfile(tmp_path):
    (tmp_path / "flags").write_text("--list\n--only=copy.*\n")
    assert jaxcomm("check", "--flagfile", tmp_path / "flags").stdout.startswith("copy.pairs")


@pytest.mark.parametrize("demand", [("gpu",), ("auto", "--expect-gpus", 2)])
def test_gpus_that_are_asked_for_and_absent_fail(demand):
    run = check(*demand[1:], platform=demand[0], env={"CUDA_VISIBLE_DEVICES": ""})
    assert (run.code, run.findings[0]["cause"]) == (1, "missing-gpu")
    assert run.statuses["shard.data"] == "skip"


def test_a_jax_that_cannot_be_imported_is_no_verdict_on_the_machine(tmp_path):
    (tmp_path / "jax.py").write_text("raise ImportError('libfoo.so is [bold]gone\\x1b[2J')")
    run = check(env={"PYTHONPATH": tmp_path})
    assert (run.code, run.report["platform"]) == (2, None)
    assert run.blamed == [("broken-install", [], [])]
    assert "libfoo.so is [bold]gone\\x1b[2J" in run.text


def test_an_interpreter_that_dies_at_start_is_reported(tmp_path):
    run = check(env=site(tmp_path, "import os; print('last words'); os._exit(7)"))
    assert run.code == 1
    assert "exited with status 7" in run.text and "last words" in run.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flagfile_may_be_written_like_a_command_line(tmp_path, encoding):
    text = "--devices 2  # two\r\n\r\n--only 'copy.*' --seed=3\r\n--json=a b.json\r\n"
    (tmp_path / "flags").write_bytes(text.encode(encoding))
    done = jaxcomm("check", "--list", "--flagfile=flags", cwd=tmp_path)
    assert done.stdout.startswith("copy.pairs") and (tmp_path / "a b.json").exists()
