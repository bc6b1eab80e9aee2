"""The user's command as a tree of processes, and their connections to the supervisor."""

import asyncio
import contextlib
import errno
import fcntl
import json
import os
import secrets
import shutil
import socket
import struct
import subprocess
import sys
import termios
import tty
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from jaxcomm.core import codec
from jaxcomm.core.errors import UsageError
from jaxcomm.engine.environment import Interpreter
from jaxcomm.engine.process import Activity, Excerpt, Worker
from jaxcomm.engine.tool import Reaped
from jaxcomm.verification.command import parent, tree
from jaxcomm.verification.events import Observe
from jaxcomm.verification.self_test import STARTUP
from jaxcomm.workspace.folder import Workspace

_READ_BYTES = 1 << 16
_PARENT = [sys.executable, "-I", "-S", parent.__file__]
_CREDENTIALS = struct.Struct("iII")


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    stdout: int = 1  # where its output goes; its errors go to standard error too, unless quiet
    is_quiet: bool = False  # it reads nothing and shows nothing
    python: Interpreter | None = None  # if set, the command must run JAX in this interpreter
    workspace: Workspace | None = None  # if it is not to run in the current folder

    def to_start(self) -> list[str]:
        if not (found := shutil.which(self.words[0], path=self.environment.get("PATH"))):
            raise UsageError(f"the command {self.words[0]!r} is not a program that can be run")
        words, space = [found, *self.words[1:]], self.workspace
        return [*space.launcher, *map(space.inside, words)] if space else words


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
        self.parent: str | None = None  # in /proc
        self.pid: int | None = None  # of its first process
        self.signals_seen: set[int] = set()  # which were sent to its whole process group
        words, self._meter_of_all = command.to_start(), tree.WorkMeter()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{settings.socket}")
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        inherited = _inherited_descriptors()
        with open(os.devnull) as nothing:
            stdin = os.dup(0 if 0 in inherited and not command.is_quiet else nothing.fileno())
        self._has_a_terminal = os.isatty(2) and not command.is_quiet
        self._errors, errors = _terminal_like(2) if self._has_a_terminal else os.pipe()
        self._news, news = os.pipe()
        try:
            self.program = Reaped(
                [*_PARENT, str(news), *words],
                stdin,
                stdout=subprocess.DEVNULL if command.is_quiet else command.stdout,
                stderr=errors,
                pass_fds=(stdin, news, *(each for each in inherited if each > 2)),
                env=_observed(command.environment, settings),
            )
        finally:
            for descriptor in (stdin, errors, news):
                os.close(descriptor)
        self._open = {self._errors, self._news}
        for descriptor in self._open:
            os.set_blocking(descriptor, False)
            self._loop.add_reader(descriptor, self.drain)
        self._loop.add_reader(self._listener, self.accept)

    def members(self) -> list[tree.Member]:
        return tree.descendants(self.parent)

    def activity(self) -> Activity:
        return "computing" if self._meter_of_all.is_at_work(self.parent) else "idle"

    def drain(self) -> None:
        of_the_reaper = self.program.status
        for line in self._read(self._news).decode().splitlines():
            what, number = line.split()
            if what == "signal":
                self.signals_seen.add(int(number))
            elif what == "command":
                self.pid = int(number)
            elif what == "parent":
                self.parent = number
            else:
                self.status = int(number)
        if self.status is None:
            self.status = of_the_reaper
        if data := self._read(self._errors):
            for log in (self.errors, *(each.log for each in self._connections)):
                log.add(data)
        with contextlib.suppress(OSError):
            if data and self._has_a_terminal:
                _copy_size(2, self._errors)
            while data and not self._is_quiet:
                data = data[os.write(2, data) :]

    def _read(self, descriptor: int) -> bytes:
        data = b""
        with contextlib.suppress(BlockingIOError):
            while descriptor in self._open and len(data) < _READ_BYTES:
                try:
                    more = os.read(descriptor, _READ_BYTES)
                except OSError as error:
                    if error.errno != errno.EIO:  # which is how a terminal ends
                        raise
                    more = b""
                data += more
                if not more:
                    self._close(descriptor)
        return data

    def _close(self, descriptor: int) -> None:
        self._open.remove(descriptor)
        self._loop.remove_reader(descriptor)
        os.close(descriptor)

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
        for descriptor in list(self._open):
            self._close(descriptor)
        self._loop.remove_reader(self._listener)
        self._listener.close()


def _inherited_descriptors() -> list[int]:
    """Returns the descriptors that jaxcomm was started with. Python's own are not inheritable."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            found += [descriptor] * os.get_inheritable(descriptor)
    return found


def _terminal_like(terminal: int) -> tuple[int, int]:
    """Opens a pseudo-terminal, so that the command's errors can be kept as they pass."""
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    _copy_size(terminal, ours)
    return ours, theirs


def _copy_size(source: int, target: int) -> None:
    fcntl.ioctl(target, termios.TIOCSWINSZ, fcntl.ioctl(source, termios.TIOCGWINSZ, bytes(8)))


def _observed(environment: Mapping[str, str], settings: Observe) -> dict[str, str]:
    path = os.pathsep.join(filter(None, (STARTUP, environment.get("PYTHONPATH"))))
    return {**environment, "PYTHONPATH": path, Observe.VARIABLE: json.dumps(codec.encode(settings))}
