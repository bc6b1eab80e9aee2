"""A worker's end of its connection to the supervisor."""

import faulthandler
import importlib
import os
import resource
import socket
import sys
from typing import NoReturn, Protocol

from jaxcomm.core import wire
from jaxcomm.core.events import AllGatherRequest, Failed, Started
from jaxcomm.core.wire import Event, FromWorker
from jaxcomm.engine import requests


class Supervisor(Protocol):
    def emit(self, event: FromWorker) -> None: ...

    def gather(self, text: str) -> tuple[str, ...]:
        """Waits for every process of the task to offer a text, and returns all, by rank."""


class NoSupervisor:
    """A stand-in for the supervisor when one process runs a check by itself, as benchmarks do."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    def emit(self, event: FromWorker) -> None:
        if isinstance(event, Event):
            self.events.append(event)

    def gather(self, text: str) -> tuple[str, ...]:
        return (text,)


class Channel:
    def __init__(self, channel_fd: int, stack_fd: int) -> None:
        self.socket = socket.socket(fileno=channel_fd)
        self._lines = self.socket.makefile("rb")
        faulthandler.enable(stack_fd)
        faulthandler.register(wire.STACK_SIGNAL, stack_fd)
        # Dumping the core of a GPU process takes minutes and fills the user's folder.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        self.emit(Started(os.path.basename(os.path.realpath("/proc/self"))))

    def emit(self, event: wire.FromWorker) -> None:
        self.socket.sendall(wire.dump(event))

    def receive(self) -> wire.Request:
        """Waits for the next request, and exits the process if the supervisor is gone."""
        line = self._lines.readline()
        if not line:
            os._exit(0)
        return wire.load(line, wire.Request)

    def gather(self, text: str) -> tuple[str, ...]:
        self.emit(AllGatherRequest(text))
        answer = self.receive()
        assert isinstance(answer, requests.AllGatherReply)
        return answer.texts

    def fail(self, error: BaseException, cause: str | None = None) -> None:
        self.emit(Failed.of(error, cause))

    def serve(self, module: str) -> NoReturn:
        """Runs the module's `main` on this channel, and ends the process."""
        try:
            importlib.import_module(f"jaxcomm.{module}").main(self)
        except BaseException as error:
            self.fail(error)
        finally:
            # JAX's exit handlers can block for ever after a failure.
            sys.stderr.flush()
            os._exit(0)

    def close(self) -> None:
        self._lines.close()
        self.socket.close()
