"""The user's command as a tree of processes, and their connections to the supervisor."""

import asyncio
import contextlib
import json
import os
import secrets
import shutil
import socket
import struct
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from jaxcomm.core import codec
from jaxcomm.core.errors import UsageError
from jaxcomm.engine.environment import Interpreter
from jaxcomm.engine.process import Excerpt, Worker
from jaxcomm.engine.tool import Reaped
from jaxcomm.verification.events import Observe
from jaxcomm.verification.self_test import STARTUP

_READ_BYTES = 1 << 16
_CREDENTIALS = struct.Struct("iII")


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    stdout: int = 1  # where its output goes; its errors go to standard error too, unless quiet
    is_quiet: bool = False  # it reads nothing and shows nothing
    python: Interpreter | None = None  # if set, the command must run JAX in this interpreter

    def program(self) -> str:
        if found := shutil.which(self.words[0], path=self.environment.get("PATH")):
            return found
        raise UsageError(f"the command {self.words[0]!r} is not a program that can be run")


class _OfTheCommand(Worker):
    """A worker that is only listened to: the user's command gets no requests or stack signals."""

    def send_line(self, line: bytes) -> None:
        raise NotImplementedError("nothing is asked of the command")

    def ask_for_stack(self) -> None:
        pass


class Connection(_OfTheCommand):
    """The supervisor's connection to one thread of the command."""

    def __init__(self, connection: socket.socket, command: "RunningCommand") -> None:
        super().__init__()
        self._socket, self._command = connection, command
        connection.setblocking(False)
        asyncio.get_running_loop().add_reader(connection, self._read)

    def drain(self) -> None:
        self._command.drain()
        if self.hung_up:
            self.status = self._command.status

    def kill(self) -> None:
        """Stops listening."""
        if not self.hung_up:
            self.hung_up = True
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if data:
            self.hear("events", data)
        else:
            self.kill()
        self.on_news()


class RunningCommand(_OfTheCommand):
    """The command under a reaper, so that none of its processes outlives it or the supervisor."""

    def __init__(
        self, command: Command, settings: Observe, on_connection: Callable[[Connection], None]
    ) -> None:
        super().__init__()
        self.errors, self._on_connection = Excerpt(), on_connection
        self._is_quiet = command.is_quiet
        self._loop, self._connections = asyncio.get_running_loop(), list[Connection]()
        settings = replace(settings, socket=f"jaxcomm-{secrets.token_hex(16)}")
        words = [command.program(), *command.words[1:]]
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{settings.socket}")
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        with open(os.devnull) as nothing:
            has_input = not command.is_quiet and os.path.exists("/proc/self/fd/0")
            stdin = os.dup(0 if has_input else nothing.fileno())
        try:
            self.program = Reaped(
                [f"--stdin={stdin}", *words],
                stdout=subprocess.DEVNULL if command.is_quiet else command.stdout,
                stderr=subprocess.PIPE,
                pass_fds=(stdin,),
                env=_observed(command.environment, settings),
            )
        finally:
            os.close(stdin)
        assert self.program.reaper.stderr is not None
        self._errors = self.program.reaper.stderr
        os.set_blocking(self._errors.fileno(), False)
        self._loop.add_reader(self._errors, self.drain)
        self._loop.add_reader(self._listener, self.accept)

    @property
    def gone(self) -> bool:
        return self.program.status is not None

    def drain(self) -> None:
        self.status = self.program.status
        with contextlib.suppress(BlockingIOError, ValueError):
            if not (data := os.read(self._errors.fileno(), _READ_BYTES)):
                self._loop.remove_reader(self._errors)
            for log in (self.errors, *(each.log for each in self._connections if data)):
                log.add(data)
            with contextlib.suppress(OSError):
                while data and not self._is_quiet:
                    data = data[os.write(2, data) :]

    def accept(self) -> None:
        """Accepts connections from this user only, as anyone may connect to an abstract socket."""
        with contextlib.suppress(BlockingIOError):
            while True:
                peer, _ = self._listener.accept()
                told = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(told)[1] == os.geteuid():
                    self._connections.append(Connection(peer, self))
                    self._on_connection(self._connections[-1])
                else:
                    peer.close()

    def forget(self, connection: Connection) -> None:
        connection.kill()
        self._connections.remove(connection)

    def kill(self) -> None:
        self.program.close()
        self.drain()
        for connection in self._connections:
            connection.kill()
        for stream in (self._listener, self._errors):
            self._loop.remove_reader(stream)
            stream.close()


def _observed(environment: Mapping[str, str], settings: Observe) -> dict[str, str]:
    path = os.pathsep.join(filter(None, (STARTUP, environment.get("PYTHONPATH"))))
    return {**environment, "PYTHONPATH": path, Observe.VARIABLE: json.dumps(codec.encode(settings))}
