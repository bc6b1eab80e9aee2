"""No output replaces an input, and streams are written to."""

import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

from jaxcomm.cli import files
from jaxcomm.cli.main import main
from jaxcomm.reports.merge import merge_saved
from tests.command import LIMIT, ROOT, environment, jaxcomm
from tests.stand_ins.simulated_nodes import SimulatedNodes, node_report

OPTIONS = ("json", "html", "junitxml", "markdown", "prometheus")
OOM = "RuntimeError: CUDA out of memory. Tried to allocate 2 GiB\n"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    one = node_report("a")
    texts = {
        "n1.json": replace(one, verdict="fail").to_json(),
        "n2.json": one.to_json(),
        "job.log.0": OOM,
        "job.log.1": "step 1\n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def shell(line, *prefix):
    script = f'jaxcomm() {{ {shlex.quote(sys.executable)} -m jaxcomm "$@"; }}; {line}'
    command = [*prefix, "bash", "-c", script]
    return subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=LIMIT)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refused(folder, capsys, words):
    before, _ = contents(folder), capsys.readouterr()
    status, said = main(words.split()), capsys.readouterr().err
    return (status, said.count("\n"), contents(folder)) == (2, 1, before) and "input" in said


@pytest.mark.parametrize("line", ["report --json n*.json", "explain --html job.log.*"])
def test_a_glob_does_not_lose_its_first_match(here, line):
    before, done = contents(here), shell(f"jaxcomm {line}")
    assert (done.returncode, done.stdout, contents(here)) == (2, "", before)
    assert "be an input" in done.stderr


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize(
    "words",
    [
        "report --{} n1.json n2.json",
        "report n2.json --{} n1.json",
        "report --{} cut.json n2.json",
        "report --{} n0.json n2.json",
        "compare --{} n1.json n2.json n2.json",
        "explain --{} job.log.0 job.log.1",
        "explain --{} stderr stdout",
        "explain --{} lines.json job.log.1",
        "explain stdout --{} stderr",
        "explain . --{} lines.json",
        "verify --{} a.py b.py",
        "bisect --good 0.6.2 --bad 0.7.0 --{} a.py b.py",
        "sweep --{} a.py",
        "bandwidth --{} job.log.0",
        "inventory --from gpu.xml --{} smi.xml",
        "check --list --flagfile flags --{} flags",
    ],
)
def test_no_command_replaces_what_may_be_an_input(here, capsys, option, words):
    for name in ("stderr", "stdout", "lines.json", "a.py", "b.py", "gpu.xml", "smi.xml"):
        (here / name).write_text(f"# {name}\n")
    (here / "cut.json").write_text((here / "n1.json").read_text()[:900])
    (here / "n0.json").touch()
    (here / "flags").write_text("--only=copy.*\n")
    assert refused(here, capsys, words.format(option))


def test_reports_of_clusters_and_merged_ones_are_inputs_too(here, capsys):
    for rack in "abc":
        nodes = {rack + number: node_report(rack + number) for number in "12"}
        (here / f"merged-{rack}.json").write_text(merge_saved(nodes).to_json())
    for rack, size in (("a", 2), ("b", 3), ("c", 4)):
        (here / f"rack-{rack}.json").write_text(SimulatedNodes(size).check().to_json())
    for kind in ("merged", "rack"):
        first, second, third = (f"{kind}-{rack}.json" for rack in "abc")
        assert refused(here, capsys, f"report --json {first} {second}")
        assert refused(here, capsys, f"report --json {first} {second} {third}")
        assert main(f"report --json all-{kind}.json {first} {second}".split()) == 0
    assert main(["report", "--json", "all-rack.json", first, second, third]) == 0


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize(
    "runs",
    [
        ("report --{} out n1.json n2.json", "report --{} out n2.json other.json"),
        ("report n1.json --{} out", "report n2.json --{} out"),
        ("explain --{} out job.log.0", "explain --{} out job.log.1"),
        ("compare --{} out n2.json failed.json", "compare --{} out n2.json n2.json"),
    ],
    ids=["merge", "report", "explain", "compare"],
)
def test_a_new_output_replaces_the_last(here, capsys, option, runs):
    good = node_report("b")
    wrong = tuple(replace(result, status="fail") for result in good.results)
    (here / "other.json").write_text(good.to_json())
    (here / "failed.json").write_text(replace(good, results=wrong).to_json())
    (here / "out").touch()
    assert main(runs[0].format(option).split()) == 1
    first = (here / "out").read_text()
    if runs[1].format(option) == "report n2.json --json out":  # it holds a node's report
        assert refused(here, capsys, runs[1].format(option))
    else:
        assert main(runs[1].format(option).split()) == 0
        assert (here / "out").read_text() not in (first, "")


@pytest.mark.parametrize(
    "output",
    [
        "/dev/stdout >>job.out",
        "/dev/stderr 2>>job.out",
        "/dev/fd/7 7>>job.out",
        "/proc/self/fd/7 7>>job.out",
        "link >>job.out",
        "job.out >>job.out",
        "/proc/$$/fd/8",
    ],
)
def test_a_descriptor_is_written_to_where_it_stands(here, output):
    (here / "job.out").write_text("before\n")
    (here / "link").symlink_to("/dev/stdout")
    done = shell(f"exec 8>>job.out; jaxcomm report n2.json --json {output} && echo after >&8")
    first, *report, last = (here / "job.out").read_text().splitlines()
    assert (done.returncode, first, last) == (0, "before", "after")
    assert json.loads("".join(report))["hostname"] == "a"


def test_a_scripts_output_keeps_its_order_without_appending(here):
    shell("{ echo before; jaxcomm report n2.json --prometheus /dev/stdout; echo after; } >job.out")
    lines = (here / "job.out").read_text().splitlines()
    assert (lines[0], lines[1][:17], lines[-1]) == ("before", "# HELP jaxcomm_ok", "after")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("report n2.json --json /dev/fd/9", "Bad file descriptor"),
        ("report n2.json --json /dev/stdin <job.log.0", "for reading only"),
        ("explain - --json job.log.0 <job.log.0", "it is the input"),
        ("explain job.log.0 --json /dev/stdout >>job.log.0", "it is the input"),
    ],
)
def test_a_descriptor_that_is_no_output_is_refused(here, line, message):
    done = shell(f"jaxcomm {line}")
    assert (done.returncode, (here / "job.log.0").read_text()) == (2, OOM)
    assert message in done.stderr


def test_a_pipe_stays_a_pipe_and_its_reader_may_come_late(here):
    os.mkfifo("pipe")
    done = shell("jaxcomm report n2.json --json pipe >&2 & sleep 0.8; timeout 60 cat pipe; wait $!")
    assert (done.returncode, json.loads(done.stdout)["hostname"]) == (0, "a")
    assert (here / "pipe").is_fifo()


def test_a_pipe_that_nobody_empties_is_given_up(here, monkeypatch):
    monkeypatch.setattr(files, "_READER_SECONDS", 0.05)
    monkeypatch.setattr(files, "_STALL_SECONDS", 0.05)
    os.mkfifo("pipe")
    with pytest.raises(OSError, match="nothing reads this pipe"):
        files.save("pipe", "x")
    idle = open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK))  # noqa: SIM115
    with idle, pytest.raises(OSError, match="took nothing"):
        files.save("pipe", "x" * (4 << 20))


def test_a_file_that_is_a_mount_point_is_written_in_place(here):
    private = ("unshare", "--map-root-user", "--mount")
    mount = "touch outside termination-log; mount --bind outside termination-log"
    if shell(mount, *private).returncode:
        pytest.skip("this machine allows no bind mount")
    run = "jaxcomm report {} --prometheus termination-log"
    done = shell(f"{mount}; {run.format('n1.json')}; {run.format('n2.json')}", *private)
    assert done.returncode == 0 and re.search("(?m)^jaxcomm_ok.* 1", (here / "outside").read_text())


@pytest.mark.parametrize("words", ["check --logs job.log.0", "sweep --save job.log.0"])
def test_a_folder_option_leaves_a_file_alone(here, capsys, words):
    assert (main(words.split()), (here / "job.log.0").read_text()) == (2, OOM)
    assert "File exists" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("limit", "words", "message"),
    [
        ("-n 6", "check --platform cpu", "out of file descriptors"),
        ("-n 12", "check --platform cpu", "out of file descriptors"),
        ("-n 8", f"verify {ROOT}/tests/samples/case.py", "out of file descriptors"),
        ("-v 200000", "report /dev/zero", "out of memory"),
    ],
)
def test_a_shortage_gets_one_line(limit, words, message):
    done = shell(f"ulimit {limit}; jaxcomm {words}")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert done.stderr.startswith(f"jaxcomm: {message}")


@pytest.mark.parametrize("options", [("--json", "-"), ("--summary",), ()])
def test_a_failed_write_to_standard_output_gives_no_verdict(options):
    command = [sys.executable, "-m", "jaxcomm", "report", ROOT / "tests/samples/format1/check.json"]
    with open("/dev/full", "w") as full:
        streams = {"stdout": full, "stderr": subprocess.PIPE, "text": True}
        done = subprocess.run([*command, *options], env=environment(), timeout=LIMIT, **streams)
    assert (done.returncode, done.stderr.endswith("No space left on device\n")) == (2, True)


@pytest.mark.parametrize(("text", "script"), [("{}", ":"), ("", ":"), (None, "echo {} >c.json")])
def test_a_file_of_the_users_command_is_not_replaced(tmp_path, text, script):
    if text is not None:
        (tmp_path / "c.json").write_text(text)
    command = ("--", "sh", "-c", script, "-", "--config=c.json")
    done = jaxcomm("verify", "--json", "c.json", *command, cwd=tmp_path)
    assert (done.returncode, "cannot write the report to 'c.json'" in done.stderr) == (2, True)
    assert (tmp_path / "c.json").read_text().strip() == ("{}" if text is None else text)
