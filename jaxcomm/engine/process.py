"""The supervisor's end of one worker process: its events, its log, its stack and its activity."""

import abc
import asyncio
import contextlib
import os
import re
import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from jaxcomm.core import wire
from jaxcomm.core.codec import DecodeError
from jaxcomm.core.events import Started
from jaxcomm.core.wire import Stream

_MILESTONE = re.compile(rb"NCCL version | - Init |stuck")
_READ_BYTES = 1 << 16
# "loading" is reading files or filling memory, which a process that only spins does not do.
Activity = Literal["idle", "computing", "loading"]
SAMPLE_SECONDS = 0.5
_BUSY_SHARE = 0.05  # of one core; low, for overloaded machines
# Thresholds for "loading", per sample. Threads that only wake each other stay below these.
_LEAST_BYTES, _LEAST_NEW_PAGES = 1024, 256


@dataclass(frozen=True)
class _Totals:
    """A process's counters from /proc, including those of finished children such as ptxas."""

    ticks: int = 0  # in user mode and in the kernel
    new_pages: int = 0
    pages_read: int = 0
    bytes_read: int = 0


def stat_of(proc_id: str | None) -> list[bytes]:
    """Returns the fields of proc_pid_stat(5) from the state on, or none if the process is gone."""
    return read_proc(proc_id, "stat").rpartition(b")")[2].split()


class ActivityMeter:
    def __init__(self) -> None:
        self._sampled_at, self._totals = time.monotonic(), _Totals()
        self._activity: Activity = "idle"

    def read(self, proc_id: str | None) -> Activity:
        now = time.monotonic()
        if (elapsed := now - self._sampled_at) < SAMPLE_SECONDS:
            return self._activity
        stat, io = stat_of(proc_id), read_proc(proc_id, "io").split()
        counts = (sum(map(int, each)) for each in (stat[11:15], stat[7:9], stat[9:11], io[1:2]))
        old, new = self._totals, _Totals(*counts)
        share = (new.ticks - old.ticks) / os.sysconf("SC_CLK_TCK") / elapsed
        if (
            new.pages_read > old.pages_read
            or new.bytes_read - old.bytes_read >= _LEAST_BYTES
            or new.new_pages - old.new_pages >= _LEAST_NEW_PAGES
        ):
            self._activity = "loading"
        else:
            starved = stat[:1] == [b"R"]  # runnable, even if it gets no CPU time
            self._activity = "computing" if share > _BUSY_SHARE or starved else "idle"
        self._sampled_at, self._totals = now, new
        return self._activity


def read_proc(proc_id: str | None, name: str) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{proc_id}/{name}", "rb") as file:
        return file.read()
    return b""


class Excerpt:
    """The start and the end of a stream of any length."""

    _HEAD, _TAIL = 8 << 10, 24 << 10

    def __init__(self) -> None:
        self.size = 0
        self._kept = bytearray()
        # The lines that tell how NCCL's start goes, wherever they were.
        self.milestones: deque[str] = deque(maxlen=1024)
        self._last_line = b""

    def add(self, data: bytes) -> None:
        *lines, rest = (self._last_line + data).split(b"\n")
        self._last_line = rest[-1024:]
        self.milestones += (
            line.decode(errors="replace") for line in filter(_MILESTONE.search, lines)
        )
        self.size += len(data)
        self._kept += data
        del self._kept[self._HEAD : -self._TAIL]

    def text(self) -> str:
        left_out = self.size - len(self._kept)
        gap = f"\n[{left_out:,} bytes left out]\n".encode() if left_out else b""
        return (self._kept[: self._HEAD] + gap + self._kept[self._HEAD :]).decode(errors="replace")


class Worker(abc.ABC):
    """The supervisor's view of a worker, on this node or another."""

    def __init__(self) -> None:
        self.proc_id: str | None = None
        self.is_doomed = False  # it has been told to end
        self.status: int | None = None  # negative for a signal
        self.hung_up = False
        self.protocol_error: str | None = None
        self.inbox: deque[wire.FromWorker] = deque()
        self.log = Excerpt()
        self.stack = Excerpt()
        self.bytes_written = 0
        self.on_news: Callable[[], None] = lambda: None
        self.on_output: Callable[[Stream, bytes], None] = lambda stream, data: None
        self._partial, self._meter = bytearray(), ActivityMeter()

    @abc.abstractmethod
    def send_line(self, line: bytes) -> None: ...

    @abc.abstractmethod
    def drain(self) -> None:
        """Reads whatever is available without waiting."""

    @abc.abstractmethod
    def ask_for_stack(self) -> None: ...

    @abc.abstractmethod
    def kill(self) -> None: ...

    @property
    def gone(self) -> bool:
        return self.hung_up or self.status is not None

    def is_stopped(self) -> bool:
        return self._state() in (b"T", b"t")

    def activity(self) -> Activity:
        return self._meter.read(self.proc_id if self.status is None else None)

    def _state(self) -> bytes:
        return next(iter(stat_of(self.proc_id) if self.status is None else ()), b"")

    def send(self, request: wire.Request) -> None:
        self.send_line(wire.dump(request))

    def take_log(self) -> str:
        """Returns what the worker has written since the last call."""
        self.drain()
        text, self.log, self.bytes_written = self.log.text(), Excerpt(), 0
        return text

    def hear(self, stream: Stream, data: bytes) -> None:
        self.bytes_written += len(data) * (stream != "events")  # a burn reports for days
        {"events": self._take_events, "log": self.log.add, "stack": self.stack.add}[stream](data)
        self.on_output(stream, data)

    def _take_events(self, data: bytes) -> None:
        if self.protocol_error:
            return
        self._partial += data
        *lines, self._partial = self._partial.split(b"\n")
        try:
            if len(self._partial) > wire.MAX_LINE_BYTES:
                raise DecodeError("a message without an end")
            for line in lines:
                self._take(wire.load(bytes(line), wire.FromWorker))
        except DecodeError as error:
            self.protocol_error = str(error)

    def _take(self, message: wire.FromWorker) -> None:
        if not isinstance(message, Started):
            self.inbox.append(message)
        elif self.proc_id is None and message.proc_id.isdecimal():
            self.proc_id = message.proc_id


class Process(Worker):
    """A worker on this node. Create it first, then start the process with `child_fds`."""

    def __init__(self) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self.socket, child_socket = socket.socketpair()
        log, stack = os.pipe(), os.pipe()
        self.child_fds = (child_socket.detach(), log[1], stack[1])
        self._streams: dict[int, Stream] = {
            self.socket.fileno(): "events",
            log[0]: "log",
            stack[0]: "stack",
        }
        for fd in self._streams:
            os.set_blocking(fd, False)
            self._loop.add_reader(fd, self._read, fd)

    def started(self) -> None:
        """Closes this side's copies of `child_fds`, once the process has them."""
        for fd in self.child_fds:
            os.close(fd)

    def send_line(self, line: bytes) -> None:
        # A worker that is gone, or that does not read, shows as a crash or a hang.
        with contextlib.suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, max(len(line), 1 << 18))
            self.socket.sendall(line)

    def drain(self) -> None:
        for fd in list(self._streams):
            self._read(fd)

    def is_running(self) -> bool:
        """Tells whether the process exists. A zombie counts, as its threads may hold a GPU."""
        return bool(self._state())

    def kill(self) -> None:
        """Stops listening. A subclass ends the process."""
        self.is_doomed = True
        for fd in self._streams:
            self._loop.remove_reader(fd)
            if fd != self.socket.fileno():
                os.close(fd)
        self._streams.clear()
        self.socket.close()

    def _read(self, fd: int) -> None:
        try:
            data = os.read(fd, _READ_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if data:
            self.hear(self._streams[fd], data)
        else:
            self._loop.remove_reader(fd)
            self.hung_up |= fd == self.socket.fileno()
        self.on_news()
