"""A healthy machine passes, however awkward the place in which jaxcomm has to run."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest

from jaxcomm.core.report import Report
from tests.command import LIMIT, ROOT, Background, as_run, environment, wait_for
from tests.stand_ins import cluster

FEW = ("--platform", "cpu", "--devices", "2", "--only", "p2p.pairs", "--only", "host.*")
CHECK = [sys.executable, "-m", "jaxcomm", "check", *FEW]


def in_namespaces(script, *command, **settings):
    """As process 1, with mounts, a host name and a network of its own."""
    cluster.require("unshare")
    private = [
        "unshare",
        "--mount",
        "--uts",
        "--net",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ]
    if subprocess.run([*private, "true"], capture_output=True, timeout=LIMIT).returncode:
        cluster.lacking("namespaces")
    shell = ["sh", "-ec", f'ip link set lo up; {script}; exec "$@"', "sh"]
    return subprocess.run(
        [*private, *shell, *command],
        env=environment(**settings),
        capture_output=True,
        text=True,
        timeout=LIMIT,
    )


def test_as_process_1_with_nothing_writable_and_a_host_name_that_does_not_resolve(tmp_path):
    script = f"hostname nowhere.invalid; mount -t tmpfs -o ro none {tmp_path}; cd {tmp_path}"
    proxies = dict.fromkeys(("http_proxy", "HTTPS_PROXY", "grpc_proxy"), "http://127.0.0.1:9")
    places = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), tmp_path)
    settings = {**proxies, **places, "LC_ALL": "C", "PYTHONUTF8": 0, "COLUMNS": 20}
    done = in_namespaces(script, *CHECK, "--json", "-", **settings)
    run = as_run(done.returncode, done.stdout, done.stderr)
    assert (run.code, run.statuses["p2p.pairs"]) == (0, "pass"), run.text
    assert run.report["hostname"] == "nowhere.invalid"


def test_a_full_disk_costs_neither_the_old_report_nor_the_findings(tmp_path, tmp_path_factory):
    (old := tmp_path_factory.mktemp("old") / "r.json").write_text(Report().to_json())
    script = (
        f"mount -t tmpfs -o size=16k none {tmp_path}; cd {tmp_path}; cp {old} r.json;"
        "cat /dev/zero >filler 2>/dev/null || true"
    )
    then_show = ["sh", "-c", f'"$@"; echo "status $?"; cmp {old} r.json && ls -A', "sh"]
    done = in_namespaces(script, *then_show, *CHECK, "--json", "r.json", TMPDIR=tmp_path)
    assert "pass  p2p" in done.stdout
    assert done.stdout.endswith("status 2\nfiller\nr.json\n")
    assert done.stderr == "jaxcomm: cannot write the report to 'r.json': No space left on device\n"


def test_a_user_other_than_root():
    """It may read the checkout and Python wherever they are, and can do nothing else of root's."""
    cluster.require("setpriv")
    reads = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", *reads]
    done = in_namespaces(f"cd {ROOT}", *nobody, *CHECK, HOME="/nonexistent")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("seed", range(3))
def test_a_kill_at_a_random_moment_leaves_no_process_and_no_file(tmp_path, seed):
    with Background("--devices", 2, env={"TMPDIR": tmp_path, "HOME": tmp_path}) as run:
        time.sleep(random.Random(seed).uniform(0, 5))
        os.kill(run.process.pid, signal.SIGKILL)
        wait_for(lambda: not run.processes(), 10)
    assert list(tmp_path.iterdir()) == []
