"""The fork server: it imports JAX once, touches no device, and forks and signals workers."""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
from typing import NoReturn

from jaxcomm.core.events import Done, Exited, Phase
from jaxcomm.core.wire import FORK_ORDER
from jaxcomm.engine.requests import Preload
from jaxcomm.engine.worker import boot
from jaxcomm.engine.worker.channel import Channel


def main(channel: Channel) -> None:
    preload = channel.receive()
    assert isinstance(preload, Preload)
    libraries, module = preload.libraries, preload.module
    # Imports make many objects and no garbage. Frozen, their pages also stay shared after a fork.
    gc.disable()
    for name in libraries:
        channel.emit(Phase(f"import {name}", "import"))
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:
            channel.fail(error, "broken-install")
            return
    importlib.import_module(f"jaxcomm.{module}")
    gc.freeze()
    gc.enable()
    channel.emit(Done())
    _fork_on_request(channel, module)


def _fork_on_request(channel: Channel, module: str) -> None:
    """Forks and signals workers on order. A fork order carries the channel, log and stack fds."""
    child_ended, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    pids: dict[int, int] = {}  # of the workers that have not been reaped, by number
    while True:
        ready, _, _ = select.select([channel.socket, child_ended], [], [])
        if child_ended in ready:
            child_ended.recv(4096)
            _report_exits(channel, pids)
        if channel.socket in ready:
            order, fds, _, _ = socket.recv_fds(channel.socket, FORK_ORDER.size, 3)
            if not order:
                return
            number, signal_number = FORK_ORDER.unpack(order)
            if signal_number:
                if number in pids:
                    _signal(pids[number], signal_number)
                continue
            # A site customisation may have started threads or a backend, which no fork survives.
            safe_to_fork = len(os.listdir("/proc/self/task")) == 1
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                channel.close()
                _become_worker(module, fds, safe_to_fork)
            pids[number] = pid
            for fd in fds:
                os.close(fd)


def _signal(pid: int, number: int) -> None:
    """Signals a child. It must not have been reaped, or its pid could be another process's."""
    os.kill(pid, number)
    if number == signal.SIGKILL:
        with contextlib.suppress(OSError):  # it may not lead a group yet
            os.killpg(pid, number)


def _report_exits(channel: Channel, pids: dict[int, int]) -> None:
    for number, pid in list(pids.items()):
        if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            _signal(pid, signal.SIGKILL)  # for whatever the worker started
            _, status = os.waitpid(pids.pop(number), 0)
            channel.emit(Exited(number, os.waitstatus_to_exitcode(status)))


def _become_worker(module: str, fds: list[int], keep_imports: bool) -> NoReturn:
    channel_fd, log_fd, stack_fd = fds
    try:
        os.setpgid(0, 0)
        os.dup2(log_fd, 1)
        os.dup2(log_fd, 2)
        os.close(log_fd)
        if keep_imports:
            Channel(channel_fd, stack_fd).serve(module)
        arguments = [boot.__file__, module, str(channel_fd), str(stack_fd)]
        os.execv(sys.executable, [sys.executable, *arguments])
    finally:
        os._exit(1)
