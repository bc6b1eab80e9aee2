"""--launcher env, with network namespaces for nodes."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxcomm.cluster import rendezvous
from jaxcomm.core.errors import UsageError
from jaxcomm.core.options import Options
from tests.command import ROOT, jaxcomm, wait_for
from tests.stand_ins import cluster

slow = pytest.mark.slow
SECRET = {"JAXCOMM_TOKEN": "secret"}
BRIEF = ("check", "--only", "ordinal.executable", "--only", "p2p.nodes")
TWO = ("rank-0", "rank-1")
TORCHRUN = {"MASTER_ADDR": "a", "MASTER_PORT": "29500", "TORCHELASTIC_USE_AGENT_STORE": "True"}
TORCHRUN |= {"GROUP_RANK": "1", "GROUP_WORLD_SIZE": "2", "RANK": "8", "WORLD_SIZE": "16"}
JOBSET = {"MASTER_ADDR": "set-w-0-0.set", "NNODES": "2", "JOB_COMPLETION_INDEX": "0"}


@pytest.mark.parametrize(
    ("environment", "found"),
    [
        (
            {"MASTER_ADDR": "a.b", "MASTER_PORT": "7", "NNODES": "3", "JOB_COMPLETION_INDEX": "2"},
            ("a.b", 7, ("rank-0", "rank-1", "rank-2"), 2),
        ),
        (
            {"SLURM_STEP_NODELIST": "g[08-10,7],h", "SLURM_NNODES": "5", "SLURM_NODEID": "0"},
            ("g08", 29417, ("g08", "g09", "g10", "g7", "h"), 0),
        ),
        (
            {"JAX_COORDINATOR_ADDRESS": "a:9", "NNODES": "1", "WORLD_SIZE": "8", "RANK": "0"},
            ("a", 9, ("rank-0",), 0),
        ),
        (  # torchrun, which listens on MASTER_PORT itself, and was started by srun
            TORCHRUN | {"SLURM_NODEID": "0", "SLURM_STEP_NODELIST": "b,a", "PET_NNODES": "1:4"},
            ("a", 29417, TWO, 1),
        ),
        (TORCHRUN | {"TORCHELASTIC_USE_AGENT_STORE": "False"}, ("a", 29500, TWO, 1)),
        (
            {"LWS_LEADER_ADDRESS": "a.b", "LWS_GROUP_SIZE": "2", "LWS_WORKER_INDEX": "1"},
            ("a.b", 29417, TWO, 1),
        ),
        (
            {"SKYPILOT_NODE_IPS": "a\nb", "SKYPILOT_NUM_NODES": "2", "SKYPILOT_NODE_RANK": "1"},
            ("a", 29417, TWO, 1),
        ),
        (
            {"COORDINATOR_ADDRESS": "a", "COORDINATOR_PORT": "6666"}
            | {"NUM_PROCESSES": "2", "PROCESS_ID": "1"},
            ("a", 6666, TWO, 1),
        ),
        (JOBSET | {"HOSTNAME": "set-w-0-0"}, ("set-w-0-0.set", 29417, TWO, 0)),
        (JOBSET | {"HOSTNAME": "set-w-1-0"}, ("set-w-0-0.set", 29417, TWO, None)),
        (JOBSET | {"HOSTNAME": "host", "JOB_INDEX": "1"}, ("set-w-0-0.set", 29417, TWO, None)),
        (
            JOBSET | {"HOSTNAME": "set-w-1-0", "JAX_PROCESS_ID": "1"},
            ("set-w-0-0.set", 29417, TWO, 1),
        ),
        (
            {"JAX_NUM_PROCESSES": "16", "SLURM_STEP_NUM_NODES": "2", "SLURM_NODEID": "1"}
            | {"MASTER_ADDR": "a"},
            ("a", 29417, TWO, 1),
        ),
    ],
)
def test_the_usual_variables_are_read(environment, found):
    meeting = rendezvous.find(Options(launcher="env"), environment | SECRET, 1)
    assert (meeting.host, meeting.port, meeting.names, meeting.rank) == found


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"JAXCOMM_TOKEN": " "}, "set JAXCOMM_TOKEN"),
        ({"RANK": "2"}, "no rank 2 among 2"),
        ({"RANK": "x"}, "RANK must be a whole number"),
        ({"NNODES": ""}, "needs --nodes"),
        ({"MASTER_ADDR": ""}, "needs --coordinator"),
        ({"MASTER_ADDR": "a:port"}, "must be a host's name"),
    ],
)
def test_what_is_missing_or_wrong_is_named(changes, said):
    environment = {"MASTER_ADDR": "a", "NNODES": "2", "RANK": "0", **SECRET, **changes}
    with pytest.raises(UsageError, match=said):
        rendezvous.find(Options(launcher="env"), environment, 1)


def test_its_options_need_it():
    done = jaxcomm("check", "--node-rank", 0)
    assert (done.returncode, "needs --launcher env" in done.stderr) == (2, True)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with cluster.bridged(tmp_path_factory.mktemp("nodes"), 4) as (_, spaces):
        yield spaces


def on(nodes, ranks, *words, size=4, secrets=(), own=(), devices=1):
    command = [sys.executable, "-m", "jaxcomm", "--launcher", "env", "--json", "-"]
    command += ["--platform", "cpu", "--devices", devices]
    pipes, spaces = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}, list(nodes.values())
    meeting = {"MASTER_ADDR": next(iter(nodes)), "NNODES": size, **SECRET}
    started = [
        spaces[n].start(
            *command[:3],
            *dict(own).get(n, words),
            *command[3:],
            env={**meeting, "RANK": n, **dict(secrets).get(n, {})},
            **pipes,
        )
        for n in ranks
    ]
    # Each is read at once, or a full pipe would hold one up.
    with ThreadPoolExecutor(len(started)) as threads:
        return list(threads.map(lambda n, each: spaces[n].finish(each), ranks, started))


def accused(done):
    return done.code, [(found["cause"], found["nodes"]) for found in done.findings]


@slow
def test_healthy_nodes_all_pass_with_one_report(nodes):
    later_job = {"RANK": "", "JOB_COMPLETION_INDEX": 0, "JOB_INDEX": 1}
    second_process = {"GROUP_RANK": 0, "LOCAL_RANK": 1}
    roles = {0: {"GROUP_RANK": 0}, 2: later_job, 3: second_process}
    first, *others = on(nodes, range(4), *BRIEF, "--only", "shard.nodes", size=3, secrets=roles)
    assert (accused(first), first.statuses["shard.nodes"]) == ((0, []), "pass"), first.text
    assert all((each.code, each.report) == (0, first.report) for each in others)


@slow
@pytest.mark.parametrize(
    ("other", "said"),
    [(("burn", "10m"), "the command: check on"), ((*BRIEF, "--strict"), "--strict: False on")],
)
def test_nodes_that_were_asked_for_different_things_are_all_told_so(nodes, other, said):
    for done in on(nodes, (0, 1), *BRIEF, size=2, own={1: other}):
        assert (accused(done), said in done.text) == ((2, [("command-mismatch", [])]), True)


@slow
def test_every_schedule_passes_between_two_nodes_on_two_to_four_stages(nodes):
    words = ("check", "--level", "full", "--only", "pipeline.nodes")
    done, _ = on(nodes, (0, 1), *words, size=2, devices=2)
    assert accused(done) == (0, []), done.text
    assert len(done.results["pipeline.nodes"]["facts"]["most passes in flight"]) == 3 * 3


@slow
def test_every_node_names_the_one_that_never_starts(nodes):
    for done in on(nodes, (0, 1, 3), *BRIEF, "--timeout", 3):
        assert accused(done) == (1, [("node-unreachable", ["rank-2"])]), done.text


@slow
def test_the_others_name_a_coordinator_that_never_starts(nodes):
    (done,) = on(nodes, (1,), *BRIEF, "--deadline", 3)
    assert accused(done) == (1, [("node-unreachable", ["rank-0"])])


@slow
def test_a_node_with_another_token_is_turned_away(nodes):
    secrets = {1: {"JAXCOMM_TOKEN": "another"}}
    first, second = on(nodes, (0, 1), *BRIEF, "--timeout", 2, size=2, secrets=secrets)
    assert accused(first) == (1, [("node-unreachable", ["rank-1"])])
    assert (second.code, "turned this node away" in second.text) == (1, True)


@slow
def test_a_burn_names_the_node_of_a_bad_device(nodes):
    words = ("burn", "1s", "--only", "burn.memory", "--inject", "bitflip,device=1,rate=0.05")
    for done in on(nodes, (0, 1), *words, size=2):
        assert accused(done) == (1, [("wrong-result", ["rank-1"])]), done.text
        assert done.report["command"] == "burn"


@slow
def test_bandwidth_names_a_link_with_added_delay(nodes):
    ends = {address: nodes[address] for address in list(nodes)[1::2]}
    relay = [sys.executable, ROOT / "tests/stand_ins/delay.py", "0.02"]
    with subprocess.Popen([*relay, *(space.name for space in ends.values())]) as cable:
        try:
            for (own, space), other in zip(ends.items(), reversed(ends), strict=True):
                wait_for(lambda space=space: "slow" in space.run("ip link"))
                space.run(f"ip link set slow up; ip route add {other} dev slow src {own}")
            done, *_ = on(nodes, range(4), "bandwidth", "-e", "64K", "-n", 5)
        finally:
            cable.kill()
    assert accused(done) == (0, [("slow", ["rank-1", "rank-3"])]), done.text
    assert "the link between rank-1 and rank-3 is slow" in done.text
    assert "# GB/s from each row's node" in done.text
    assert "# all-reduce over gloo, on devices 0-3" in done.text
