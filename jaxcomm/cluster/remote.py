"""The supervisor's end of a node's agent, and of the workers that it relays."""

import asyncio
import itertools
import time

from jaxcomm.cluster import relay
from jaxcomm.cluster.relay import Checked, Command, State, WorkerOutput
from jaxcomm.core import wire
from jaxcomm.core.codec import DecodeError
from jaxcomm.core.report import Report
from jaxcomm.core.task import Devices
from jaxcomm.engine.process import Activity, Worker


class Agent:
    """The connection to the agent on one node."""

    def __init__(self, address: str, writer: asyncio.StreamWriter, host: str = "") -> None:
        self.address = address
        self.host = host
        self.reaches_us_at = str(writer.get_extra_info("sockname")[0])
        self.report: Report | None = None
        self.lost: str | None = None  # why nothing more will come from it
        self.last_heard = time.monotonic()
        self._writer = writer
        self._workers: dict[int, RemoteWorker] = {}
        self._numbers = itertools.count()

    def send(self, message: relay.ToAgent) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.dump(message))

    async def fork(self, gpus: Devices | None) -> "RemoteWorker":
        """Asks the agent for a new worker. The agent itself waits until its GPUs are free."""
        number = next(self._numbers)
        self._workers = {n: worker for n, worker in self._workers.items() if not worker.is_doomed}
        worker = self._workers[number] = RemoteWorker(self, number)
        worker.hung_up = self.lost is not None
        self.send(Command(number, "fork"))
        return worker

    async def listen(self, reader: asyncio.StreamReader) -> None:
        try:
            while (line := await reader.readline()).endswith(b"\n"):
                self.last_heard = time.monotonic()
                self._take(wire.load(line, relay.FromAgent))
            self.give_up("its agent ended")
        except (DecodeError, ValueError) as error:
            self.give_up(f"its agent broke the protocol ({error})")
        except OSError as error:
            self.give_up(f"the connection to its agent broke ({error})")

    def give_up(self, why: str) -> None:
        """Closes the connection, which makes the agent end its workers and itself."""
        self.lost = self.lost or why
        self._writer.transport.abort()
        for worker in self._workers.values():
            worker.hung_up = True
            worker.on_news()

    def _take(self, message: relay.FromAgent) -> None:
        if isinstance(message, Checked):
            self.report = message.report
        elif isinstance(message, (WorkerOutput, State)) and (
            worker := self._workers.get(message.worker)
        ):
            if isinstance(message, WorkerOutput):
                worker.hear(message.stream, message.data.encode("latin-1", "replace"))
            else:
                worker.status, worker.hung_up = message.status, message.hung_up
                worker.stopped, worker.doing = message.stopped, message.activity
            worker.on_news()


class RemoteWorker(Worker):
    """A worker on another node, reached through that node's agent."""

    def __init__(self, agent: Agent, number: int) -> None:
        super().__init__()
        self._agent, self._number = agent, number
        self.stopped = False
        self.doing: Activity = "idle"

    def send_line(self, line: bytes) -> None:
        self._agent.send(Command(self._number, "send", line.decode()))

    def drain(self) -> None:
        """Does nothing, since the agent forwards all output as it comes."""

    def is_stopped(self) -> bool:
        return self.stopped

    def activity(self) -> Activity:
        return self.doing

    def ask_for_stack(self) -> None:
        self._agent.send(Command(self._number, "stack"))

    def kill(self) -> None:
        self.is_doomed = True
        self._agent.send(Command(self._number, "kill"))
