"""Ray, Slurm and MPI. A launcher lists the nodes, and starts an agent on each."""

import importlib.util
import json
import os
import re
import shutil
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxcomm.core.errors import UsageError
from jaxcomm.core.options import Options
from jaxcomm.core.report import Report
from jaxcomm.core.text import clip, some
from jaxcomm.engine.tool import run_tool
from jaxcomm.node.rules import driver
from jaxcomm.reports.merge import without_gpus

# A launcher gives up on all its nodes when one is down, so each gets its own launch, up to this.
_MOST_LAUNCHES = 64
# srun reads these. Given a CPU count it ignores --whole, and gives the agent only one task's CPUs.
_SHAPE_OF_THE_JOB = (
    "SLURM_GPUS",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_TRES_PER_TASK",
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",  # its name in Slurm 22.05 and 23.02
    "SLURM_CPUS_PER_GPU",
    "SLURM_EXACT",
)
_RAY_DRIVER = str(Path(__file__).with_name("ray_driver.py"))
# The folder that holds this jaxcomm comes first, so a checkout on a shared disk works too.
_START_AGENT = (
    f"import sys; sys.path[0] = {str(Path(__file__).parents[2])!r}; "
    "from jaxcomm.cluster.agent import main; main()"
)
_FOR_UNSEEN_GPUS = (
    "Ray counts a node's GPUs once, when it starts. See that nvidia-smi lists them, and start Ray "
    "there again, without --num-gpus=0 or an empty CUDA_VISIBLE_DEVICES. If this is meant, leave "
    "the node out with --hosts, or pass --platform cpu."
)


@dataclass(frozen=True)
class ClusterNode:
    name: str  # unique in the run
    address: str  # or a hostname that resolves to it
    id: str  # the launcher's own name for it
    gpus: int = 0  # how many Ray, or the Slurm job, has there


@dataclass(frozen=True)
class LaunchCommand:
    """One call of a launcher, and the nodes whose agents it starts."""

    command: list[str]
    names: tuple[str, ...]


async def find_hosts(
    options: Options, seconds: float, cancelled: Callable[[], object]
) -> tuple[list[ClusterNode], list[str]]:
    """Returns the nodes to check, and those that cannot take part, each with the reason."""
    left_out: list[str] = []

    async def ask(what: str, *command: str) -> list[str]:
        status, text = await run_tool(command, seconds, cancelled)
        if status != 0:
            said = "it does not answer" if status is None else text.strip().rpartition("\n")[2]
            raise UsageError(f"cannot get the nodes from {what}: {clip(said)}")
        return text.splitlines()

    allocation = os.environ.get("SLURM_JOB_NODELIST")
    if options.launcher == "ray":
        if importlib.util.find_spec("ray") is None:
            raise UsageError("--launcher ray needs Ray, in the cluster's version: pip install ray")
        lines = await ask("Ray", *_ray_driver(options), "list")
        hosts = [ClusterNode(*json.loads(line[5:])) for line in lines if line.startswith("node ")]
        left_out = [
            line[9:] for line in lines if line.startswith("left-out ") and not options.hosts
        ]
    elif options.launcher == "mpi" and (options.hosts or not allocation):
        _program("mpirun")
        return _named_apart(
            [ClusterNode(name, name, name) for name in options.hosts or ["localhost"]]
        ), []
    elif allocation:
        _program("srun" if options.launcher == "slurm" else "mpirun")
        listing = ("--noheader", "--Node", "--all", f"--nodes={allocation}", "--format=%N %o")
        rows = dict.fromkeys(
            tuple(line.split()) for line in await ask("Slurm", _program("sinfo"), *listing)
        )
        gpus = await _gpus_of_the_job(ask) if options.launcher == "slurm" else {}
        hosts = [
            ClusterNode(row[0], row[1], row[0], gpus.get(row[0], 0))
            for row in rows
            if len(row) == 2
        ]
    else:
        raise UsageError("--launcher slurm needs an allocation: run it under sbatch or salloc")
    hosts = _named_apart(hosts)
    if unknown := set(options.hosts) - {
        word for host in hosts for word in (host.name, host.address)
    }:
        raise UsageError(f"--hosts: no {some(sorted(unknown))} among {some(h.name for h in hosts)}")
    if not hosts:
        raise UsageError(f"--launcher {options.launcher} has no node")
    chosen = [h for h in hosts if not options.hosts or {h.name, h.address} & set(options.hosts)]
    return chosen, left_out


async def _gpus_of_the_job(ask: Callable[..., Awaitable[list[str]]]) -> dict[str, int]:
    scontrol, gpus = _program("scontrol"), {}
    job = await ask(
        "Slurm", scontrol, "--details", "show", "job", os.environ.get("SLURM_JOB_ID", "0")
    )
    for nodes, resources in re.findall(r"^ +Nodes=(\S+) .*GRES=(\S+)", "\n".join(job), re.M):
        count = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)", resources)))
        names = (
            await ask("Slurm", scontrol, "show", "hostnames", nodes)
            if "[" in nodes
            else nodes.split(",")
        )
        gpus.update(dict.fromkeys(names, count))
    return gpus


def launches(
    options: Options,
    hosts: Sequence[ClusterNode],
    settings: dict[str, object],
    singly: bool = False,
) -> list[LaunchCommand]:
    """Returns the commands that start the agents. `settings` says where the supervisor is."""
    if options.launcher == "ray":
        ids = json.dumps({host.name: host.id for host in hosts})
        command = [*_ray_driver(options), "start", ids, _START_AGENT, json.dumps(settings)]
        return [LaunchCommand(command, tuple(host.name for host in hosts))]
    size, found = 1 if singly else -(-len(hosts) // _MOST_LAUNCHES), []
    for gpus in dict.fromkeys(host.gpus for host in hosts):
        alike = [host for host in hosts if host.gpus == gpus]
        for batch in (alike[first : first + size] for first in range(0, len(alike), size)):
            names, ids = tuple(host.name for host in batch), ",".join(host.id for host in batch)
            agent = agent_command(settings, names)
            slurm = options.launcher == "slurm"
            start = _srun(ids, len(batch), gpus) if slurm else _mpirun(ids, len(batch))
            found.append(LaunchCommand([*start, *options.launcher_args, *agent], names))
    return found


def agent_command(settings: dict[str, object], names: Sequence[str]) -> list[str]:
    return [sys.executable, "-c", _START_AGENT, json.dumps(settings), *names]


def _srun(nodes: str, count: int, gpus: int) -> list[str]:
    """Returns an srun command for one task per node, with all the job's resources on that node."""
    unset = [word for name in _SHAPE_OF_THE_JOB for word in ("-u", name)]
    shape = [f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", f"--nodelist={nodes}"]
    shape += [f"--gpus-per-node={gpus}", "--gpu-bind=none"] if gpus else []
    sharing = ["--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--job-name=jaxcomm"]
    patient = ["--no-kill", "--kill-on-bad-exit=0", "--wait=0"]
    return [_program("env"), *unset, _program("srun"), *shape, *sharing, *patient]


def _mpirun(hosts: str, count: int) -> list[str]:
    return [_program("mpirun"), "-n", str(count), "-host", hosts, "-bind-to", "none"]


def _ray_driver(options: Options) -> list[str]:
    address = options.ray_address or os.environ.get("RAY_ADDRESS") or "auto"
    return [sys.executable, _RAY_DRIVER, address, options.platform]


def _program(name: str) -> str:
    if (path := shutil.which(name)) is None:
        raise UsageError(f"the launcher needs {name}, which is not on PATH")
    return os.path.abspath(path)


def _named_apart(hosts: list[ClusterNode]) -> list[ClusterNode]:
    times, seen = Counter(host.name for host in hosts), Counter[str]()
    named = []
    for host in hosts:
        seen[host.name] += 1
        suffix = f"-{seen[host.name]}" if times[host.name] > 1 else ""
        named.append(replace(host, name=host.name + suffix))
    return named


def unseen_gpus(inventory: Report, among_gpus: bool) -> Report | None:
    """Returns a failed report if Ray missed a node's GPUs, since its checks could pass on the CPU.

    `among_gpus` says that Ray has GPUs on other nodes.
    """
    node = inventory.machine.node
    present = driver.gpus_present(node)
    # A container sees its host's PCI bus, even if it is a CPU worker that was given no GPU.
    given_none = node.host and node.host.in_container and node.driver.state == "absent"
    if among_gpus and given_none:
        return None
    if not present:
        hung = any(result.breakdowns and result.status == "fail" for result in inventory.results)
        return inventory if hung else None
    return without_gpus(inventory, f"Ray has no GPU here, although {present}", _FOR_UNSEEN_GPUS)
