"""Starts workers on this machine, most by forking. Each process tree runs under a reaper."""

import asyncio
import contextlib
import signal
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxcomm.core import wire
from jaxcomm.core.events import Exited, Outcome, Phase
from jaxcomm.core.task import Devices
from jaxcomm.engine import requests
from jaxcomm.engine.process import Process
from jaxcomm.engine.tool import Reaped
from jaxcomm.engine.watch import Watcher

_PYTHON = (sys.executable,)
_BOOT = str(Path(__file__).parent / "worker" / "boot.py")
# Only the end of a process frees its GPUs. One that is stuck in the driver never ends.
_EXIT_SECONDS = 10.0


class ReapedProcess(Process):
    """A fresh interpreter that runs the `main` of a module of jaxcomm."""

    def __init__(
        self, module: str, environment: Mapping[str, str], python: Sequence[str] = _PYTHON
    ) -> None:
        super().__init__()
        channel, log, stack = self.child_fds
        command = [*python, _BOOT, module, str(channel), str(stack)]
        try:
            self._program = Reaped(
                command, stdout=log, stderr=log, pass_fds=(channel, stack), env=environment
            )
        finally:
            self.started()

    def drain(self) -> None:
        super().drain()
        self.status = self._program.status

    def ask_for_stack(self) -> None:
        if self.proc_id is not None:  # until it has reported, the signal would kill it
            self._program.reaper.send_signal(wire.STACK_SIGNAL)

    def kill(self) -> None:
        """Ends the process and all its descendants."""
        self.drain()
        super().kill()
        self._program.reaper.terminate()
        self._program.close()


async def ask_once(
    module: str,
    request: wire.Request,
    environment: Mapping[str, str],
    watcher: Watcher,
    python: str = sys.executable,
) -> Outcome:
    """Starts a worker for one request, and ends it afterwards."""
    worker = ReapedProcess(module, environment, [python])
    try:
        worker.send(request)
        return await watcher.follow_one(worker, Phase("start Python", "import"))
    finally:
        worker.kill()


class _ForkedProcess(Process):
    """A forked worker. The fork server signals it, as only a parent knows its pid is not reused."""

    def __init__(self, server: socket.socket, number: int, gpus: Devices | None) -> None:
        super().__init__()
        self._server, self._number, self.gpus = server, number, gpus
        with contextlib.suppress(OSError):  # the worker then shows as having hung up
            socket.send_fds(server, [wire.FORK_ORDER.pack(number, 0)], self.child_fds)
        self.started()

    def ask_for_stack(self) -> None:
        if self.proc_id is not None:
            self._signal(wire.STACK_SIGNAL)
            self._signal(signal.SIGCONT)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        super().kill()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self._server.sendall(wire.FORK_ORDER.pack(self._number, number))


class LocalWorkers:
    """Forks workers in milliseconds, from a fork server that has imported JAX once."""

    def __init__(
        self,
        preload: requests.Preload,
        environment: Mapping[str, str],
        watcher: Watcher,
        python: Sequence[str] = _PYTHON,  # the command that starts it
    ) -> None:
        self.environment = environment
        self._preload, self._watcher, self._python = preload, watcher, python
        self._server: ReapedProcess | None = None
        self._imported = Outcome()
        self._lock = asyncio.Lock()
        self._workers: dict[int, _ForkedProcess] = {}  # until their exit is reported
        self._forked = 0

    async def prepare(self) -> Outcome:
        """Starts a fork server if needed, and returns how its imports went. No GPU is used."""
        async with self._lock:
            if self._server and (self._server.gone or self._server.is_stopped()):
                self.close()
            if self._server is None:
                server = ReapedProcess("engine.worker.fork_server", self.environment, self._python)
                self._server = server
                server.send(self._preload)
                self._imported = await self._watcher.follow_one(
                    server, Phase("start Python", "import")
                )
                server.on_news = self._note_exits
                if self._imported.breakdown:
                    self.close()
            return self._imported

    async def fork(self, gpus: Devices | None) -> Process | Outcome:
        """Returns a new worker for these GPUs (None means any), or else the failed outcome."""
        give_up = time.monotonic() + _EXIT_SECONDS
        while self._are_held(gpus) and time.monotonic() < give_up:
            if self._watcher.cancellation.reason or not self._server or self._server.is_stopped():
                break
            await asyncio.sleep(0.01)
        imported = await self.prepare()
        if self._server is None:
            return imported
        self._forked += 1
        worker = _ForkedProcess(self._server.socket, self._forked, gpus)
        self._workers[self._forked] = worker
        return worker

    def close(self) -> None:
        """Ends the fork server and all its workers."""
        if self._server:
            self._server.kill()
        for worker in self._workers.values():
            worker.is_doomed = True
        self._server, self._workers = None, {}

    def _are_held(self, gpus: Devices | None) -> bool:
        """Tells whether a worker that was killed but has not yet exited holds any of these GPUs."""
        held = [w.gpus for w in self._workers.values() if w.is_doomed and w.is_running()]
        return gpus != () and any(
            own != () and (own is None or gpus is None or not set(own).isdisjoint(gpus))
            for own in held
        )

    def _note_exits(self) -> None:
        while self._server and self._server.inbox:
            event = self._server.inbox.popleft()
            if isinstance(event, Exited) and (worker := self._workers.pop(event.worker, None)):
                worker.status = event.status
                worker.on_news()
