"""jaxcomm accept, and faults that each need one particular check."""

import sys

import pytest

from tests.command import ALL_CURES, as_run
from tests.gpu.machines import emulated, only, uuids

pytestmark = pytest.mark.gpu
SMALL = ["--memory", "1G"]


@pytest.fixture
def accept(tmp_path):
    return lambda machine, *words, env=None: machine.jaxcomm(
        "accept", "--html", tmp_path / "page.html", *words, env=env
    )


@pytest.mark.slow
def test_a_mixed_node_that_was_ordered_passes(accept, tmp_path):
    chosen = only("mixed.*", "shard.data", "copy.*", "burn.speed", "burn.health")
    machine = emulated("H100,A10", options=SMALL)
    run = accept(machine, "--expect=1xA10,1xH100", "--burn=1s", "--min-tflops=1e-6", *chosen)
    assert (run.code, run.report["findings"]) == (0, []), run.text
    assert {"p2p.pairs", "mixed.pipeline", "burn.speed"} < {
        c for c, s in run.statuses.items() if s == "pass"
    }
    page = (tmp_path / "page.html").read_text()
    assert all(each in page for each in ("1650522003821", "92.00.36.00.02", "300 of 300 W"))


def test_a_node_that_is_not_as_ordered_fails_at_once(accept):
    run = accept(emulated("A100,A800"), "--expect=2xA100")
    assert (run.code, run.blamed) == (1, [("not-as-ordered", [], [])]), run.text
    assert run.statuses["ordinal.executable"] == "skip"


def test_capped_cards_fail_an_acceptance_and_a_floor(accept):
    machine = emulated("T4", "power-cap:0@100", options=SMALL)
    run = accept(
        machine, "--burn=1s", "--min-tflops=50", *only("host.*", "burn.speed", "burn.health")
    )
    assert (run.code, run.blamed) == (1, [("slow", [0], []), ("power-capped", [0], [])]), run.text
    assert "in float16, against 50" in run.text


@pytest.mark.parametrize(
    ("fault", "check", "culprit"),
    [
        ("copy-late:0,1", "copy.used-at-once", ([], [[0, 1]])),
        ("download-flip:1", "ordinal.executable", ([1], [])),
    ],
)
def test_a_fault_of_copies_is_named(accept, fault, check, culprit):
    run = accept(emulated("A100,A800", fault), "--expect=1xA100,1xA800", *only(check))
    assert (run.code, run.blamed) == (1, [("wrong-result", *culprit)]), run.text


def test_a_link_that_is_slow_one_way_is_named_without_another():
    machine = emulated("A100,A100", "slow-way:1,0@200")
    run = machine.jaxcomm("bandwidth", "-e", "64K", "-n", 3, "--strict", *only("copy.timed"))
    assert (run.code, run.blamed) == (1, [("slow", [], [[0, 1]])]), run.text


@pytest.mark.slow
def test_a_link_that_fails_one_protocol_gets_the_cheapest_cure():
    run = emulated("A100,A100", "nccl-stale:0,1").check(*only("collective.sizes"), env=ALL_CURES)
    assert (run.code, run.blamed) == (1, [("wrong-result", [], [[0, 1]])]), run.text
    cure = run.findings[0]["cure"]
    assert (cure["env"], cure["verified"]) == ({"NCCL_PROTO": "^LL128"}, True)


@pytest.mark.slow
def test_a_bug_of_nccl_is_one_finding_with_its_version():
    run = emulated("A100,A100", "nccl-remainder").check(*only("collective.sizes"))
    assert (run.code, run.blamed) == (1, [("nccl-bug", [], [])]), run.text
    assert run.findings[0]["summary"].startswith("NCCL 2.")


@pytest.mark.any_jax
def test_a_card_that_leaves_the_bus_is_lost_and_no_other_takes_its_place():
    machine = emulated("A100,A100,A100", "falls-off:0@1", alarms="card 0: planted")
    run = machine.check(*only("ordinal.executable", "shard.data", "p2p.pairs"))
    assert (run.code, run.blamed) == (1, [("gpu-lost", [0], [])]), run.text
    assert uuids(run)[0] in run.findings[0]["summary"] and "gloo" not in run.text
    assert run.results["shard.data"]["devices"] == [1, 2]


@pytest.mark.slow
def test_mixed_nodes_that_were_ordered_pass_under_a_launcher(tmp_path):
    script = f"""
        ip link set lo up
        node() {{
            CUDA_VISIBLE_DEVICES=$2 {sys.executable} -m jaxcomm accept --launcher env --nodes 2 \\
                --coordinator 127.0.0.1 --node-rank $1 --expect 1xA100,1xA800 --only '*.nodes*' \\
                --only ordinal.executable --html /dev/null --json {tmp_path}/$1.json
        }}
        node 1 2,3 & node 0 0,1 && wait $!
    """
    machine = emulated("A100,A800,A100,A800")
    alone = ("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
    done = machine.execute(*alone, "sh", "-c", script, env={"JAXCOMM_TOKEN": "secret"})
    run = as_run(done.returncode, (tmp_path / "0.json").read_text(), done.stdout + done.stderr)
    assert (run.code, run.report["findings"]) == (0, []), run.text
    assert run.results["shard.nodes"]["devices"] == [0, 2]
    assert run.results["p2p.nodes"]["devices"] == [0, 1, 2, 3]
