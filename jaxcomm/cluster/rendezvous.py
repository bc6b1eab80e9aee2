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
# Node counts come first, since process counts are right only with one process per node.
_NODES = (
    *("NNODES", "PET_NNODES", "SLURM_STEP_NUM_NODES", "SLURM_NNODES"),
    *("JAX_NUM_PROCESSES", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"),
)
_RANKS = (
    *("NODE_RANK", "PET_NODE_RANK", "JOB_COMPLETION_INDEX", "SLURM_NODEID"),
    *("JAX_PROCESS_ID", "RANK", "OMPI_COMM_WORLD_RANK"),
)
_COORDINATORS = ("JAX_COORDINATOR_ADDRESS", "MASTER_ADDR", "PET_MASTER_ADDR")
LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    names: tuple[str, ...]  # of all nodes, by rank
    rank: int
    token: str
    patience: float  # seconds to wait for the last node

    @property
    def is_on_loopback(self) -> bool:
        with contextlib.suppress(ValueError):
            return ipaddress.ip_address(self.host).is_loopback
        return self.host == "localhost"


def find(options: Options, environment: Mapping[str, str], patience: float) -> Rendezvous:
    nodes = options.nodes if options.nodes is not None else len(options.hosts) or None
    nodes = _number("--nodes", nodes, _NODES, environment)
    rank = _number("--node-rank", options.node_rank, _RANKS, environment)
    if not 0 <= rank < nodes <= _MOST_NODES:
        raise UsageError(f"there is no rank {rank} among {nodes} nodes; ranks count from 0")
    if options.hosts and not len(set(options.hosts)) == len(options.hosts) == nodes:
        raise UsageError(f"--hosts must name each of the {nodes} nodes once, in the order of ranks")
    of_slurm = tuple(islice(_slurm_hosts(environment.get("SLURM_STEP_NODELIST", "")), nodes + 1))
    names = options.hosts or (of_slurm if len(of_slurm) == nodes else ())
    host, port = _coordinator(options, environment, names)
    # Leave half of the deadline for checking the nodes that did connect.
    patience = min(patience, options.deadline / 2) if options.deadline else patience
    names = names or tuple(f"rank-{n}" for n in range(nodes))
    found = Rendezvous(host, port, names, rank, environment.get(TOKEN, "").strip(), patience)
    if not found.token and not (found.is_on_loopback and options.interface in (None, "lo")):
        raise UsageError(f"to listen beyond loopback, set {TOKEN} to the same secret on all nodes")
    return found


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
    given = (options.coordinator, *map(env.get, _COORDINATORS), *names[:1])
    if not (address := next(filter(None, given), "").strip()):
        raise UsageError(f"--launcher env needs --coordinator, or {' or '.join(_COORDINATORS)}")
    if ":" not in address and not options.coordinator and env.get("MASTER_PORT"):
        address += f":{env['MASTER_PORT'].strip()}"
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
