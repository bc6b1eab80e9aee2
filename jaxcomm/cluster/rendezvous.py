"""Finds this node's addresses, and for --launcher env where the nodes meet. It sends nothing."""

import contextlib
import fcntl
import ipaddress
import re
import socket
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from urllib.parse import urlsplit

from jaxcomm.core.errors import UsageError
from jaxcomm.core.options import Options

TOKEN = "JAXCOMM_TOKEN"
_DEFAULT_PORT = 29417
_MOST_NODES = 100_000
# The variables for a node's rank, each with that for the number of nodes which goes with it.
# Those that users set come first, and torchrun's before those of the scheduler that starts it.
_RANKS = {
    "NODE_RANK": "NNODES",
    "JAX_PROCESS_ID": "JAX_NUM_PROCESSES",
    "GROUP_RANK": "GROUP_WORLD_SIZE",  # torchrun
    "PET_NODE_RANK": "PET_NNODES",
    "RANK": "WORLD_SIZE",
    "PROCESS_ID": "NUM_PROCESSES",  # Kubeflow's JAXJob
    "LWS_WORKER_INDEX": "LWS_GROUP_SIZE",
    "SKYPILOT_NODE_RANK": "SKYPILOT_NUM_NODES",
    "JOB_COMPLETION_INDEX": "NNODES",
    "SLURM_NODEID": "SLURM_STEP_NUM_NODES",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
}
# Node counts come first, since process counts are right only with one process per node.
_NODES = (
    *("NNODES", "GROUP_WORLD_SIZE", "PET_NNODES", "LWS_GROUP_SIZE", "SKYPILOT_NUM_NODES"),
    *("SLURM_STEP_NUM_NODES", "SLURM_NNODES"),
    *("JAX_NUM_PROCESSES", "NUM_PROCESSES", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"),
)
# The variables for the coordinator's address, each with those for its port.
_COORDINATORS = {
    "JAX_COORDINATOR_ADDRESS": ("JAX_COORDINATOR_PORT", "MASTER_PORT"),
    "MASTER_ADDR": ("MASTER_PORT",),
    "PET_MASTER_ADDR": ("MASTER_PORT", "PET_MASTER_PORT"),
    "COORDINATOR_ADDRESS": ("COORDINATOR_PORT",),
    "LWS_LEADER_ADDRESS": ("MASTER_PORT",),
    "SKYPILOT_NODE_IPS": ("MASTER_PORT",),  # one on each line, in the order of ranks
}
LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    names: tuple[str, ...]  # of all nodes, by rank
    rank: int | None  # None where rank 0 is to give this node a free one
    token: str
    patience: float  # seconds to wait for the last node
    only_listens: bool = False  # another process on this node does the work
    has_listeners: bool = False  # some node may have such a process

    @property
    def is_on_loopback(self) -> bool:
        with contextlib.suppress(ValueError):
            return ipaddress.ip_address(self.host).is_loopback
        return self.host == "localhost"


def find(options: Options, environment: Mapping[str, str], patience: float) -> Rendezvous:
    source = next((name for name in _RANKS if environment.get(name)), "")
    paired = [_RANKS[source]] if source and options.node_rank is None else []
    counts = tuple(dict.fromkeys(["NNODES", *paired, *_NODES]))
    # torchrun's own count is right even where the user has given it a range, such as 2:4.
    counts = tuple(sorted(counts, key=lambda name: ":" in environment.get(name, "")))
    nodes = options.nodes if options.nodes is not None else len(options.hosts) or None
    nodes = _number("--nodes", nodes, counts, environment)
    rank = _number("--node-rank", options.node_rank, tuple(_RANKS), environment)
    if not 0 <= rank < nodes <= _MOST_NODES:
        raise UsageError(f"there is no rank {rank} among {nodes} nodes; ranks count from 0")
    if options.hosts and not len(set(options.hosts)) == len(options.hosts) == nodes:
        raise UsageError(f"--hosts must name each of the {nodes} nodes once, in the order of ranks")
    of_slurm = tuple(islice(_slurm_hosts(environment.get("SLURM_STEP_NODELIST", "")), nodes + 1))
    under_torchrun = "TORCHELASTIC_RUN_ID" in environment or "GROUP_RANK" in environment
    # torchrun numbers the nodes in an order of its own.
    names = options.hosts or (of_slurm if len(of_slurm) == nodes and not under_torchrun else ())
    host, port = _coordinator(options, environment, names)
    is_by_completion = source == "JOB_COMPLETION_INDEX" and options.node_rank is None
    is_unranked = is_by_completion and _is_in_a_later_job(environment, host)
    if is_unranked and names:
        raise UsageError("in a JobSet of several replicas, --hosts needs --node-rank")
    only_listens = under_torchrun and environment.get("LOCAL_RANK", "0") != "0"
    # Leave half of the deadline for checking the nodes that did connect.
    patience = min(patience, options.deadline / 2) if options.deadline else patience
    names = names or tuple(f"rank-{n}" for n in range(nodes))
    own, token = None if is_unranked else rank, environment.get(TOKEN, "").strip()
    found = Rendezvous(host, port, names, own, token, patience, only_listens, under_torchrun)
    if not found.token and not (found.is_on_loopback and options.interface in (None, "lo")):
        raise UsageError(f"to listen beyond loopback, set {TOKEN} to the same secret on all nodes")
    return found


def _is_in_a_later_job(env: Mapping[str, str], coordinator: str) -> bool:
    """In a JobSet, each job counts its pods from 0, and names them JOBSET-NAME-JOB-POD."""
    if any(env.get(name, "0").strip() != "0" for name in ("JOB_GLOBAL_INDEX", "JOB_INDEX")):
        return True
    first = re.fullmatch(r"(.+-0)-0", coordinator.partition(".")[0])
    own = re.fullmatch(r"(.+-\d+)-\d+", env.get("HOSTNAME") or socket.gethostname())
    is_of_one_set = first and own and first[1].split("-")[0] == own[1].split("-")[0]
    return bool(first and own and is_of_one_set and first[1] != own[1])


def _number(flag: str, given: int | None, names: tuple[str, ...], env: Mapping[str, str]) -> int:
    if given is not None:
        return given
    if not (name := next((name for name in names if env.get(name)), None)):
        raise UsageError(f"--launcher env needs {flag}, or one of {', '.join(names)}")
    if not re.fullmatch("[0-9]{1,9}", env[name].strip()):
        raise UsageError(f"{name} must be a whole number, not {env[name]!r}")
    return int(env[name])


def _coordinator(
    options: Options, env: Mapping[str, str], names: tuple[str, ...]
) -> tuple[str, int]:
    source = next((name for name in _COORDINATORS if env.get(name, "").strip()), "")
    address = options.coordinator or "".join(env[source].split()[:1] if source else names[:1])
    if not address:
        raise UsageError(f"--launcher env needs --coordinator, or {' or '.join(_COORDINATORS)}")
    ports = [env[name] for name in _COORDINATORS.get(source, ("MASTER_PORT",)) if env.get(name)]
    if env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun itself listens there
        ports = [port for port in ports if port != env.get("MASTER_PORT")]
    if ":" not in address and not options.coordinator and ports:
        address += f":{ports[0].strip()}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if re.fullmatch(r"[\w.-]+", parts.hostname or "") and not parts.path:
            return parts.hostname or "", parts.port or _DEFAULT_PORT
    raise UsageError(
        f"the coordinator must be a host's name or IPv4 address and a port: {address!r}"
    )


def _slurm_hosts(text: str) -> Iterator[str]:
    """Expands a Slurm host list such as a[01-03,07],b."""
    for item in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        if not (ranges := re.search(r"\[([\d,-]+)\]", item)):
            yield item
            continue
        for first, last in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", ranges[1]):
            for number in range(int(first), int(last or first) + 1):
                yield from _slurm_hosts(item.replace(ranges[0], str(number).zfill(len(first)), 1))


def address_of(interface: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
        except OSError:
            known = ", ".join(name for _, name in socket.if_nameindex())
            problem = f"{socket.gethostname()} has no IPv4 address there; it has {known}"
            raise UsageError(f"--interface {interface}: {problem}") from None
    return socket.inet_ntoa(answer[20:24])


def address_towards(hosts: Iterable[str]) -> str:
    """Returns the first non-loopback source address of a route to these hosts, or else loopback."""
    for host in hosts:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            try:
                probe.connect((host.rpartition("@")[2], 9))
            except (OSError, UnicodeError):
                continue
            if not (own := str(probe.getsockname()[0])).startswith("127."):
                return own
    return LOOPBACK


def is_this_machine(host: str) -> bool:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((host.rpartition("@")[2], 0))
        except (OSError, UnicodeError, TypeError):
            return False
    return True
