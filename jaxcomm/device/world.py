"""Joins a worker to its peers with jax.distributed: on loopback, unless they are on other nodes."""

import contextlib
import os
import socket
import threading
import time

import jax

from jaxcomm.core.events import Phase
from jaxcomm.device import compat
from jaxcomm.device.compat import patches
from jaxcomm.engine.requests import Network, StartBackend
from jaxcomm.engine.worker.channel import Supervisor
from jaxcomm.node.survey import libnccl

_LOOPBACK = "127.0.0.1"
# NCCL reads these when it is first used, be that by XLA or by CuPy.
_NCCL_SETTINGS = {
    "NCCL_RAS_ENABLE": "0",  # it would listen on one fixed port
    # NCCL's warnings, the course of its start and its choice of path go to the worker's own log.
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,P2P,SHM,NET,ENV",
    "NCCL_DEBUG_FILE": "/dev/stdout",
}
# The first would make all communicators meet at one address, and CuPy cannot handle those that do
# not block. host.settings warns of both.
_DROPPED = ("NCCL_COMM_ID", "NCCL_COMM_BLOCKING")
_held = contextlib.ExitStack()  # until the process ends


def choose_network(network: Network | None) -> None:
    os.environ.update(_NCCL_SETTINGS)
    if network is None or network.interface:
        os.environ["NCCL_SOCKET_IFNAME"] = f"={network.interface}" if network else "lo"
    proxies = [name for name in os.environ if name.lower().endswith("_proxy")]
    for name in (*_DROPPED, *proxies):
        os.environ.pop(name, None)
    if any(
        name in _DROPPED for file in libnccl.nccl_settings(os.environ).values() for name in file
    ):
        libnccl.read_configuration()
        for name in _DROPPED:
            os.unsetenv(name)


def join(request: StartBackend, supervisor: Supervisor) -> None:
    rank, own = request.rank, request.network.address if request.network else _LOOPBACK
    if request.network:
        _reach_first_rank(request, own, supervisor)
    supervisor.emit(
        Phase("join the other processes with jax.distributed", "start", request.ranks[rank])
    )
    if not request.ranks[rank]:  # virtual devices on one machine
        compat.serve_copies_on(*_held.enter_context(_reserved(own)).getsockname())
    with _reserved(own) as holder:
        host, port = _of_first_rank(holder, rank, supervisor)
        if rank:
            _await_listener(host, port)
        patches.use_gloo_on(own)
        # With any of these left out, JAX would look for a cluster, and may ask the network.
        jax.distributed.initialize(
            coordinator_address=f"{host}:{port}",
            coordinator_bind_address=f"{host}:{port}",
            num_processes=len(request.ranks),
            process_id=rank,
            local_device_ids=list(range(len(request.ranks[rank]))) or [0],
        )


def _reserved(address: str) -> socket.socket:
    """A bound socket that does not listen reserves a port, yet lets a server of ours bind it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((address, 0))
    return holder


def _of_first_rank(bound: socket.socket, rank: int, supervisor: Supervisor) -> tuple[str, int]:
    own = "" if rank else "{} {}".format(*bound.getsockname())
    host, port = supervisor.gather(own)[0].split()
    return host, int(port)


def _reach_first_rank(request: StartBackend, own: str, supervisor: Supervisor) -> None:
    """Tests TCP to rank 0. A dead link fails in one time-out, where JAX would take minutes."""

    def accept_all() -> None:
        with contextlib.suppress(OSError):
            while True:
                server.accept()[0].close()

    with socket.create_server((own, 0), backlog=len(request.ranks)) as server:
        threading.Thread(target=accept_all, daemon=True).start()
        host, port = _of_first_rank(server, request.rank, supervisor)
        ends = (*request.ranks[0], *request.ranks[request.rank])
        supervisor.emit(Phase(f"connect from {own} to {host} by TCP", "run", ends))
        socket.create_connection((host, port)).close()
        supervisor.emit(Phase("wait for the other ranks to connect", "wait"))
        supervisor.gather("")
        server.shutdown(socket.SHUT_RDWR)


def _await_listener(host: str, port: int, seconds: float = 5.0) -> None:
    """Waits for the coordinator to listen, as gRPC backs off for a second if it is refused."""
    give_up = time.monotonic() + seconds
    while time.monotonic() < give_up:
        with socket.socket() as probe:
            if probe.connect_ex((host, port)) == 0:
                return
        time.sleep(0.005)
