"""Runs on each node of a cluster: it checks its own node, and relays workers for the supervisor."""

import asyncio
import contextlib
import json
import os
import socket
import sys
from typing import Any

from jaxcomm.checks.run import check_this_node
from jaxcomm.checks.runner import PRELOAD
from jaxcomm.cluster import relay, rendezvous
from jaxcomm.cluster.relay import (
    Beat,
    Checked,
    CheckNode,
    Command,
    Concluded,
    Hello,
    Interrupt,
    State,
    TakeInventory,
    WorkerOutput,
)
from jaxcomm.cluster.rendezvous import TOKEN
from jaxcomm.core import catalog, wire
from jaxcomm.core.conclusion import Invocation
from jaxcomm.core.errors import UsageError
from jaxcomm.core.events import Outcome
from jaxcomm.core.options import Options
from jaxcomm.core.report import Report
from jaxcomm.engine import environment
from jaxcomm.engine.cancellation import Cancellation
from jaxcomm.engine.local import LocalWorkers
from jaxcomm.engine.process import Process
from jaxcomm.engine.watch import Watcher
from jaxcomm.node.run import take_inventory

_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
_TICK, _TICKS_PER_BEAT = 0.1, 5


def main() -> None:
    """Runs an agent. The arguments are the supervisor's settings and the launch's node names."""
    settings, names = json.loads(sys.argv[1]), sys.argv[2:]
    name = _own_name(names)
    try:
        address = (settings["address"], settings["port"])
        asyncio.run(serve(socket.create_connection(address, settings["patience"]), name, settings))
    except UsageError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{name} has no connection to {settings['address']}:{settings['port']}: {error}")


def _own_name(names: list[str]) -> str:
    """Finds this node's name. The rank comes last, as MPI need not number ranks in host order."""
    if len(names) == 1:
        return names[0]
    if (name := os.environ.get("SLURMD_NODENAME", "")) in names:
        return name
    if len(own := list(filter(rendezvous.is_this_machine, names))) == 1:
        return own[0]
    return names[int(next((os.environ[each] for each in _RANK_VARIABLES if each in os.environ), 0))]


async def serve(connection: socket.socket, name: str, settings: dict[str, Any]) -> Report | None:
    """Serves the supervisor until it hangs up or sends the run's report, which is returned."""
    own = settings["interface"] and rendezvous.address_of(settings["interface"])
    # If the supervisor's machine dies, unacknowledged heartbeats time out and end the agent.
    patience_ms = min(int(max(settings["patience"], 60) * 1000), 2**31 - 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience_ms)
    reader, writer = await asyncio.open_connection(sock=connection, limit=relay.MAX_LINE_BYTES)
    agent = _Agent(writer)
    # The user's own secret stays off command lines.
    token = settings.get("token", os.environ.get(TOKEN, "").strip())
    address, role = own or connection.getsockname()[0], settings.get("role", {})
    agent.send(Hello(token, name, address, socket.gethostname(), **role))
    jobs = [
        *map(
            asyncio.create_task,
            (agent.listen(reader, settings.get("silence")), agent.obey(), agent.keep_in_touch()),
        )
    ]
    try:
        done, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for job in jobs:
            job.cancel()
        agent.close()
    done.pop().result()
    return agent.report


class _Agent:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer, self._cancellation, self._options = writer, Cancellation(), Options()
        self._orders: asyncio.Queue[CheckNode | TakeInventory | Command] = asyncio.Queue()
        self._local: LocalWorkers | None = None
        self._workers: dict[int, Process] = {}
        self._states: dict[int, State] = {}
        self.report: Report | None = None

    def send(self, message: relay.FromAgent) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.dump(message))

    async def listen(self, reader: asyncio.StreamReader, silence: float | None) -> None:
        with contextlib.suppress(ConnectionError, asyncio.TimeoutError):
            while (line := await asyncio.wait_for(reader.readline(), silence)).endswith(b"\n"):
                order = wire.load(line, relay.ToAgent)
                if isinstance(order, Concluded):
                    self.report = order.report
                    return
                if isinstance(order, Interrupt):
                    self._cancellation.request(order.reason, order.expired)
                elif isinstance(order, (CheckNode, TakeInventory, Command)):
                    self._orders.put_nowait(order)

    async def obey(self) -> None:
        while order := await self._orders.get():
            if isinstance(order, CheckNode):
                self._options = order.options
                checks = [catalog.BY_ID[check] for check in order.checks]
                watcher = Watcher(order.options.timeout, self._cancellation)
                self.send(Checked(await check_this_node(order.options, checks, watcher)))
            elif isinstance(order, TakeInventory):
                watcher = Watcher(order.timeout, self._cancellation)
                unmasked = {n: v for n, v in os.environ.items() if n != "CUDA_VISIBLE_DEVICES"}
                report = await take_inventory(Invocation.now("inventory"), watcher, unmasked)
                self.send(Checked(report))
            elif order.action == "fork":
                await self._fork(order.worker)
            elif worker := self._workers.get(order.worker):
                self._command(worker, order)

    async def keep_in_touch(self) -> None:
        while True:
            for _ in range(_TICKS_PER_BEAT):
                await asyncio.sleep(_TICK)
                for number in self._workers:
                    self._tell_state(number)
            self.send(Beat())

    def close(self) -> None:
        self._writer.close()
        if self._local:
            self._local.close()

    def _command(self, worker: Process, order: Command) -> None:
        if order.action == "send":
            worker.send_line(order.line.encode())
        elif order.action == "stack":
            worker.ask_for_stack()
        else:
            worker.on_news = lambda: None
            worker.kill()
            del self._workers[order.worker]

    async def _fork(self, number: int) -> None:
        if self._local is None:
            options = self._options
            settings = environment.for_workers(os.environ, options.devices, options.cpu_only)
            watcher = Watcher(options.timeout, self._cancellation)
            self._local = LocalWorkers(PRELOAD, settings, watcher)
        worker = await self._local.fork(None)
        if isinstance(worker, Outcome):
            sys.exit(f"JAX no longer imports: {worker.breakdown and worker.breakdown.detail}")
        self._workers[number] = worker
        worker.on_output = lambda stream, data: self.send(
            WorkerOutput(number, stream, data.decode("latin-1"))
        )

    def _tell_state(self, number: int) -> None:
        worker = self._workers[number]
        worker.inbox.clear()  # the supervisor reads the same bytes
        if worker.gone:
            worker.drain()
        state = State(number, worker.status, worker.hung_up, worker.is_stopped(), worker.activity())
        if self._states.get(number) != state:
            self._states = {n: s for n, s in self._states.items() if n in self._workers}
            self._states[number] = state
            self.send(state)
