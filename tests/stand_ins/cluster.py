"""Real launchers on this machine, in network and PID namespaces that have no way out."""

import contextlib
import importlib.util
import os
import select
import shutil
import subprocess
import sys
import uuid

import psutil
import pytest

from tests.command import LIMIT, as_run, environment, wait_for

_RAY_CLUSTER = """
import sys, time
from ray.cluster_utils import Cluster
size = {"num_cpus": 1, "object_store_memory": 100 << 20, "num_gpus": 0}
head = {"include_dashboard": False, **size, "num_gpus": int(sys.argv[2])}
cluster = Cluster(initialize_head=True, head_node_args=head)
cluster.add_node(**size)
cluster.wait_for_nodes()
open(sys.argv[1], "w").write(cluster.address)
time.sleep(3600)
"""
# Process 1 of a PID namespace. It reaps orphans, and when its input closes, all else dies with it.
_INIT = "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); input()"
_SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
StateSaveLocation={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port=7001 CPUs=2 Gres=gpu:2
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port=7002 CPUs=2 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


def require(*programs):
    missing = [name for name in ("ip", "nsenter", "unshare", *programs) if not shutil.which(name)]
    if os.geteuid():
        missing.append("root, for network namespaces")
    if missing:
        lacking(", ".join(missing))


def lacking(what):
    stop = pytest.fail if os.environ.get("JAXCOMM_TEST_EVERYTHING") else pytest.skip
    stop(f"needs {what}")


class Namespace:
    def __init__(self):
        self.name = f"jaxcomm-{uuid.uuid4().hex[:8]}"
        self.env, self.wrapper, self.options = {}, [], []
        self._daemons = []

    def __enter__(self):
        made = subprocess.run(["ip", "netns", "add", self.name], capture_output=True, timeout=LIMIT)
        if made.returncode:
            lacking(f"network namespaces ({made.stderr.decode().strip()})")
        unshare = ["unshare", "--pid", "--fork", "--mount-proc", "--propagation", "slave"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._init = subprocess.Popen([*unshare, sys.executable, "-I", "-c", _INIT], **pipes)
        if not (select.select([self._init.stdout], [], [], LIMIT)[0] and self._init.stdout.read(1)):
            self.__exit__()
            lacking("PID namespaces")
        self.run("ip link set lo up")
        return self

    def __exit__(self, *_):
        self._init.communicate(timeout=LIMIT)
        for daemon in self._daemons:
            daemon.wait(LIMIT)
        subprocess.run(["ip", "netns", "delete", self.name], check=True, timeout=LIMIT)

    def start(self, *command, env=None, **options):
        """Returns nsenter, whose only child is the command."""
        of_init = f"/proc/{self._init.pid}/ns"
        inside = ["nsenter", f"--net=/run/netns/{self.name}", f"--pid={of_init}/pid_for_children"]
        inside += [f"--mount={of_init}/mnt", f"--wd={os.getcwd()}", *map(str, command)]
        return subprocess.Popen(
            inside, env=environment(**self.env, **(env or {})), text=True, **options
        )

    def daemon(self, *command):
        self._daemons.append(self.start(*command, stdout=sys.stderr, stderr=subprocess.STDOUT))

    def run(self, script):
        process = self.start("sh", "-ec", script, stdout=subprocess.PIPE)
        text, _ = process.communicate(timeout=LIMIT)
        assert process.returncode == 0, script
        return text

    def start_check(self, *arguments, env=None):
        command = [sys.executable, "-m", "jaxcomm", "check", "--platform", "cpu", "--json", "-"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return self.start(*self.wrapper, *command, *self.options, *arguments, env=env, **pipes)

    def check(self, *arguments, env=None):
        return self.finish(self.start_check(*arguments, env=env))

    def finish(self, process):
        stdout, stderr = process.communicate(timeout=LIMIT)
        assert stdout, stderr
        wait_for(lambda: not self.of_jaxcomm(), 15)
        return as_run(process.returncode, stdout, stderr)

    def processes(self):
        listed = subprocess.check_output(["ip", "netns", "pids", self.name], timeout=LIMIT)
        found = []
        for pid in listed.split():
            with contextlib.suppress(psutil.Error):
                found.append(psutil.Process(int(pid)))
        return found

    def of_jaxcomm(self, *marks):
        marks, found = marks or ("cluster.agent", "boot.py", "reaper.py", "ray::Parent"), []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if any(mark in " ".join(process.cmdline()) for mark in marks):
                    found.append(process)
        return found


@contextlib.contextmanager
def mpi(folder):
    require("mpirun")
    with Namespace() as space:
        space.env = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
        space.options = ["--launcher", "mpi", "--hosts", "localhost,localhost"]
        yield space


@contextlib.contextmanager
def slurm(folder, settings="", awaited="idle"):
    require("slurmctld", "slurmd", "salloc")
    with Namespace() as space:
        host = os.uname().nodename.partition(".")[0]
        (folder / "slurm.conf").write_text(_SLURM_CONF.format(host=host, folder=folder) + settings)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2 would need systemd
        # Slurm takes any two devices for GPUs, and hands them out by CUDA_VISIBLE_DEVICES.
        (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
        space.env = {"SLURM_CONF": folder / "slurm.conf"}
        # Slurm looks up no address on a machine that has only loopback.
        space.run(
            "ip link add one type veth peer name two; ip addr add 192.0.2.1/24 dev one;"
            "ip link set one up"
        )
        space.daemon("slurmctld", "-D")
        for node in ("one", "two"):
            (folder / node).mkdir()
            space.daemon("slurmd", "-D", "-N", node)
        listing = f"sinfo -h -N -t {awaited} -o %N || true"
        wait_for(lambda: space.run(listing).split() == ["one", "two"])
        space.wrapper, space.options = ["salloc", "--quiet", "-N2"], ["--launcher", "slurm"]
        yield space


@contextlib.contextmanager
def ray(folder, gpus_of_the_head=0, env=None):
    """Ray takes the number of GPUs on trust. The second node has none."""
    require()
    if importlib.util.find_spec("ray") is None:
        lacking("Ray")
    with Namespace() as space:
        # These keep Ray from reporting its use, and from asking for its address or a cloud's.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        space.env = {
            "HOME": folder,
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
            # At Ray's default of 15, other tests starve an actor, whose exit then takes 15 s.
            "RAY_worker_niceness": 0,
            **(env or {}),
        }
        address, short = folder / "address", f"/tmp/{space.name}"  # a socket's path must be short
        space.env["RAY_TMPDIR"] = short
        space.daemon(sys.executable, "-c", _RAY_CLUSTER, address, gpus_of_the_head)
        try:
            known = wait_for(lambda: address.exists() and address.read_text(), 120)
            space.options = ["--launcher", "ray", "--ray-address", known]
            yield space
        finally:
            shutil.rmtree(short, ignore_errors=True)


@contextlib.contextmanager
def bridged(folder, count):
    """The namespace of a switch, in which jaxcomm runs, and one for each node. MPI reaches them."""
    require("nft")
    with mpi(folder) as hub, contextlib.ExitStack() as stack:
        hub.run(
            "ip link add eth0 type bridge; ip addr add 192.0.2.1/24 dev eth0; ip link set eth0 up"
        )
        nodes = {f"192.0.2.{10 + n}": stack.enter_context(Namespace()) for n in range(count)}
        for n, (address, node) in enumerate(nodes.items()):
            hub.run(
                f"ip link add port{n} type veth peer name eth0 netns {node.name};"
                f"ip link set port{n} master eth0 up"
            )
            node.run(f"ip addr add {address}/24 dev eth0; ip link set eth0 up")
        routes = "".join(f"{address}) space={node.name};; " for address, node in nodes.items())
        remote = folder / "remote-shell"
        remote.write_text(
            f"#!/bin/sh\ncase $1 in {routes}*) echo no route to $1; exit 255;; esac\n"
            'shift\nexec nsenter --net=/run/netns/$space sh -c "$*"\n'
        )
        remote.chmod(0o755)
        hub.env["OMPI_MCA_plm_rsh_agent"] = remote
        hub.options = ["--launcher", "mpi", "--interface", "eth0"]
        yield hub, nodes
