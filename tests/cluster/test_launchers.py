"""check --launcher, through real Ray, Slurm and Open MPI."""

import contextlib
import json
import os
import shutil
import signal
import sys
import time

import psutil
import pytest

from tests.command import jaxcomm, wait_for
from tests.stand_ins import cluster
from tests.stand_ins.health_check import program
from tests.stand_ins.nodes import H100, healthy, playing
from tests.test_docs import blocks

LINKS = ("--devices", 1, "--only", "p2p.nodes")
# As Ray did by default up to 2.55, it hides all GPUs from an actor that reserves none.
HIDING = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": 1}
NO_DRIVER = {"Init": "error 9"}


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """Starts a cluster of a launcher. Ray's is slow to start, so it is kept for the next test."""

    def started(launcher):
        folder = tmp_path_factory.mktemp("cluster")
        if launcher is not cluster.ray:
            return launcher(folder)
        settings = playing(started.nvml, NO_DRIVER) | HIDING
        started.ray = started.ray or stack.enter_context(cluster.ray(folder, env=settings))
        return contextlib.nullcontext(started.ray)

    started.nvml, started.ray = tmp_path_factory.mktemp("nvml"), None
    with contextlib.ExitStack() as stack:
        yield started


@pytest.mark.parametrize(
    ("launcher", "fault"), [(cluster.mpi, "crash"), (cluster.slurm, "hang"), (cluster.ray, "hang")]
)
@pytest.mark.slow
def test_healthy_nodes_pass_and_a_broken_rank_fails_and_leaves_nothing(started, launcher, fault):
    planted = ("--inject", f"{fault},link=0-1", "--timeout", 4, "--no-diagnose")
    # What runs between nodes is the same under every launcher, so one of them runs all of it.
    chosen = ["copy.pairs", "p2p.nodes", "shard.nodes"] + ["pipeline.nodes"] * (fault == "crash")
    globs = ["*.nodes*", "copy.pairs"] if fault == "crash" else chosen
    with started(launcher) as space:
        done = space.check("--devices", 2, *(f"--only={each}" for each in globs))
        broken = space.check(*LINKS, *planted)
    assert (done.code, set(done.statuses.values())) == (0, {"pass"}), done.text
    assert set(chosen) < done.statuses.keys()
    assert done.results["shard.nodes"]["devices"] == [0, 1, 2, 3]
    assert [node["devices"] for node in done.report["nodes"]] == [[0, 1], [2, 3]]
    assert (broken.code, broken.statuses["p2p.nodes"]) == (1, "fail"), broken.text
    # Two nodes have no third to tell the link from its ends.
    assert broken.blamed == [(fault, [], [])]
    assert "planted.py" in broken.results["p2p.nodes"]["breakdowns"][0]["stack"]
    assert len(broken.results["p2p.nodes"]["timelines"]) == 2


@pytest.mark.slow
def test_a_real_drop_rule_names_that_link_and_no_other(tmp_path):
    with cluster.bridged(tmp_path, 4) as (hub, nodes):
        names = list(nodes)
        nodes[names[1]].run(
            "nft add table ip cut;"
            "nft add chain ip cut in '{ type filter hook input priority 0; }';"
            f"nft add rule ip cut in ip saddr {names[3]} drop"
        )
        done = hub.check(
            *LINKS, "--only", "shard.nodes", "--hosts", ",".join(names), "--timeout", 5
        )
        assert not any(node.of_jaxcomm() for node in nodes.values())
    assert (done.code, done.blamed) == (1, [("hang", [], [[1, 3]])]), done.text
    assert done.findings[0]["nodes"] == [names[1], names[3]]
    assert sorted(done.results["p2p.nodes"]["pairs"].values()) == ["fail", *["pass"] * 5]
    assert done.results["shard.nodes"]["devices"] == [0, 1, 2]


@pytest.mark.slow
def test_nodes_that_never_answer_or_fall_silent_fail_by_name_and_the_rest_is_checked(tmp_path):
    with cluster.bridged(tmp_path, 2) as (hub, nodes):
        (good, _), (frozen, space) = nodes.items()
        hosts = ("--hosts", f"{good},{frozen},192.0.2.99")
        run = hub.start_check("--devices", 2, "--only", "copy.pairs", *hosts, "--timeout", 4)
        wait_for(lambda: space.of_jaxcomm("boot.py"))
        space.of_jaxcomm("cluster.agent")[0].suspend()
        done = hub.finish(run)
    assert (done.code, done.statuses["host.nodes"], done.statuses["copy.pairs"]) == (
        1,
        "fail",
        "pass",
    )
    silent = {
        f["nodes"][0]: f["summary"] for f in done.findings if f["cause"] == "node-unreachable"
    }
    assert silent.keys() == {frozen, "192.0.2.99"}
    assert "stopped answering" in silent[frozen]


@pytest.mark.slow
def test_a_planted_fault_is_numbered_across_nodes_and_every_device_meets_its_counterpart(tmp_path):
    with cluster.mpi(tmp_path) as space:
        options = ("--devices", 2, "--inject=zeros,device=3", "--only=ordinal.executable")
        done = space.check(*options)
        link = space.check(
            "--devices=2", "--only=p2p.nodes", "--inject=bitflip,link=1-3", "--no-diagnose"
        )
    assert (done.code, done.blamed) == (1, [("wrong-result", [3], [])])
    assert done.findings[0]["nodes"] == ["localhost-2"]
    assert (link.code, link.statuses["p2p.nodes"]) == (1, "fail")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_ending_the_supervisor_ends_every_node(tmp_path, number):
    with cluster.mpi(tmp_path) as space:
        run = space.start_check()
        wait_for(lambda: len(space.of_jaxcomm("boot.py engine.worker.fork_server")) > 3)
        time.sleep(0.5)
        psutil.Process(run.pid).children()[0].send_signal(number)
        run.communicate(timeout=30)
        wait_for(lambda: not space.processes(), 15)
    assert run.returncode == {signal.SIGTERM: 2, signal.SIGKILL: -9}[number]


@pytest.mark.slow
def test_a_launcher_that_starts_nothing_blames_no_node(tmp_path):
    with cluster.mpi(tmp_path) as space:
        done = space.check("--launcher-arg=--no-such-option")
    assert (done.code, done.blamed) == (2, [("launcher-failed", [], [])])
    assert "no-such-option" in done.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--launcher", "slurm"), "needs an allocation"),
        (("--hosts", "a,b"), "needs --launcher"),
        (("--launcher", "mpi", "--hosts", "a,-b"), "takes names"),
    ],
)
def test_bad_options_get_one_line(options, message):
    done = jaxcomm("check", *options, env={"SLURM_JOB_NODELIST": ""})
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


@pytest.mark.slow
def test_slurm_gives_each_node_all_its_gpus_however_the_job_asked(tmp_path):
    with cluster.slurm(tmp_path) as space:
        for number, asked in enumerate(
            (["--gpus=4"], ["--ntasks-per-node=2", "--gpus-per-task=1"])
        ):
            space.wrapper, logs = ["salloc", "--quiet", "-N2", *asked], tmp_path / f"logs{number}"
            assert space.check("--devices", 1, "--only", "host.nodes", "--logs", logs).code == 0
            reports = [json.loads(path.read_text()) for path in logs.glob("*/report.json")]
            masks = [
                each["environment"]["CUDA_VISIBLE_DEVICES"] for each in reports if not each["nodes"]
            ]
            assert masks == ["0,1", "0,1"]


@pytest.mark.slow
def test_a_dead_host_does_not_condemn_those_that_were_launched_with_it(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'check' in sys.orig_argv:\n"
        "    from jaxcomm.cluster import launchers\n    launchers._MOST_LAUNCHES = 2\n"
    )
    with cluster.bridged(tmp_path, 2) as (hub, nodes):
        first, second = nodes
        hosts = ("--hosts", f"{first},192.0.2.1,{second},192.0.2.99")
        done = hub.check(
            "--devices", 1, "--only", "host.nodes", *hosts, env={"PYTHONPATH": tmp_path}
        )
    assert [(f["cause"], f["nodes"]) for f in done.findings] == [
        ("node-unreachable", ["192.0.2.99"])
    ]


@pytest.mark.slow
def test_slurm_gives_each_node_all_its_cpus(tmp_path):
    # From 23.11, srun itself reads SLURM_CPUS_PER_TASK, as older releases read the other name.
    as_in_23_11 = (
        '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK\n'
        f'exec {shutil.which("srun")} "$@"'
    )
    program(tmp_path / "bin/srun", as_in_23_11)
    noting = program(tmp_path / "note", f"echo $SLURM_CPUS_ON_NODE >>{tmp_path}/cpus")
    with cluster.slurm(tmp_path) as space:
        space.wrapper += ["--ntasks-per-node=2", "--cpus-per-task=1"]
        options = ("--devices", 1, "--only", "host.nodes", f"--launcher-arg=--task-prolog={noting}")
        done = space.check(*options, env={"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"})
    assert (done.code, (tmp_path / "cpus").read_text().split()) == (0, ["2", "2"]), done.text


ON_GPUS = ("--platform", "auto", "--devices", 1, "--only", "ordinal.executable")


@pytest.mark.slow
def test_a_ray_cluster_that_sees_none_of_its_gpus_fails(started):
    with started(cluster.ray) as space:
        playing(started.nvml, healthy(H100, H100))
        done = space.check(*ON_GPUS)
    assert (done.code, done.blamed) == (1, [("missing-gpu", [], [])]), done.text
    assert [node["verdict"] for node in done.report["nodes"]] == ["fail", "fail"]


@pytest.mark.slow
def test_a_ray_node_without_gpus_is_left_out_only_if_it_has_none(tmp_path):
    with cluster.ray(tmp_path, 1, playing(tmp_path, NO_DRIVER) | HIDING) as space:
        plain = space.check(*ON_GPUS)
        playing(tmp_path, {"Init": "error 18"})  # the driver was upgraded under the running node
        lost = space.check(*ON_GPUS)
    assert (plain.code, len(plain.report["nodes"])) == (0, 1), plain.text
    assert "it has no GPU in Ray)" in plain.report["not_tested"][-1]
    (found,) = (each for each in lost.findings if each["cause"] == "missing-gpu")
    names = [{node["name"] for node in run.report["nodes"]} for run in (plain, lost)]
    assert (lost.code, set(found["nodes"])) == (1, names[1] - names[0]), lost.text


@pytest.mark.slow
def test_the_deadline_finds_a_hang_on_another_node(tmp_path):
    hung = playing(tmp_path, {"Init": "hang"})
    with cluster.mpi(tmp_path) as space:
        space.options = ["--launcher", "mpi", "--hosts", "localhost"]
        done = space.check(*ON_GPUS, "--deadline", 12, "--timeout", 4, env=hung)
    assert (done.code, done.findings[0]["cause"]) == (1, "hang"), done.text


@pytest.mark.parametrize(
    ("launcher", "submit"), [(cluster.slurm, "sbatch --wait"), (cluster.ray, "sh")]
)
@pytest.mark.slow
def test_the_manuals_preflight_starts_the_job_on_healthy_nodes_only(
    started, tmp_path, launcher, submit
):
    recipes = blocks("clusters.md", "sh")
    (tmp_path / "job.sh").write_text(
        next(x for x in recipes if f"{launcher.__name__} --deadline" in x)
    )
    brief = "--platform cpu --only ordinal.executable --devices 1 $FAULT"
    program(tmp_path / "jaxcomm", f'{sys.executable} -m jaxcomm "$@" {brief}')
    program(tmp_path / "python", "touch trained")
    with started(launcher) as space:
        first = (
            f"cd {tmp_path}; export PATH={tmp_path}:/usr/bin:/bin RAY_ADDRESS={space.options[-1]}"
        )
        planted = space.run(f"{first}; FAULT=--inject=zeros,device=1 {submit} job.sh || echo $?")
        assert (planted.split()[-1], (tmp_path / "trained").exists()) == ("1", False)
        space.run(f"{first}; {submit} job.sh")
    assert (tmp_path / "trained").exists()
