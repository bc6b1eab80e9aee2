"""Starts processes on this machine, each tree under a keeper."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from jaxcomm.core.events import Exited
from jaxcomm.engine.process import Process

_REAPER = str(Path(__file__).with_name("reaper.py"))
_BOOT = str(Path(__file__).parent / "worker" / "boot.py")
_REAPER_SECONDS = 1.0


class ReapedProcess(Process):
    """A fresh interpreter that runs a module of jaxcomm."""

    def __init__(
        self, module: str, environment: Mapping[str, str], python: str = sys.executable
    ) -> None:
        super().__init__()
        channel, log, stack = self.child_fds
        worker = [python, _BOOT, module, str(channel), str(stack)]
        try:
            self._reaper = subprocess.Popen(
                [sys.executable, "-I", "-S", _REAPER, *worker],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=(channel, stack),
                env=environment,
                start_new_session=True,  # Ctrl-C is for the supervisor to handle
            )
        finally:
            self.started()

    def drain(self) -> None:
        super().drain()
        if (code := self._reaper.poll()) is not None:
            self.status = 128 - code if code > 128 else code

    def kill(self) -> None:
        """Ends the process and all its descendants."""
        self.drain()
        super().kill()
        assert self._reaper.stdin is not None
        self._reaper.stdin.close()
        self._reaper.terminate()
        self._reaper.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._reaper.wait(_REAPER_SECONDS)


class ForkServer(ReapedProcess):
    """Imports JAX once, and then forks workers in milliseconds."""

    def __init__(self, module: str, environment: Mapping[str, str], python: str = sys.executable):
        super().__init__(module, environment, python)
        self._workers: dict[int, Process] = {}
        self._forked = 0

    def fork(self) -> Process:
        """Call it once the template has reported that its imports are done."""
        self.on_news = self._note_exits
        worker = self._workers[self._forked] = Process()
        self._forked += 1
        with contextlib.suppress(OSError):  # the worker then shows as having hung up
            socket.send_fds(self.socket, [b"f"], worker.child_fds)
        worker.started()
        return worker

    def _note_exits(self) -> None:
        while self.inbox:
            event = self.inbox.popleft()
            if isinstance(event, Exited) and (worker := self._workers.pop(event.worker, None)):
                worker.status = event.status
                worker.on_news()


class Tool:
    """Another program, such as srun or uv. It is ended with all that it started."""

    def __init__(self, command: Sequence[str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        kept = [sys.executable, "-I", "-S", _REAPER, *command]
        self._reaper = subprocess.Popen(
            kept, stdin=subprocess.PIPE, stdout=self._log, stderr=self._log, start_new_session=True
        )

    @property
    def status(self) -> int | None:
        return self._reaper.poll()

    def output(self) -> str:
        """The start of what it has written."""
        return os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace")

    def end(self) -> None:
        assert self._reaper.stdin is not None
        self._reaper.stdin.close()

    def close(self) -> None:
        self.end()
        self._log.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._reaper.wait(_REAPER_SECONDS)


async def run_tool(
    command: Sequence[str], seconds: float, cancelled: Callable[[], object]
) -> tuple[int | None, str]:
    """Its exit status, or None if it had to be ended; and what it wrote."""
    give_up = time.monotonic() + seconds
    with contextlib.closing(Tool(command)) as tool:
        while tool.status is None and time.monotonic() < give_up and not cancelled():
            await asyncio.sleep(0.02)
        return tool.status, tool.output()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))
