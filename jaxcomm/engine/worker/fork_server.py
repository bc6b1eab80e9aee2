"""The template: it imports JAX once, touches no device, and forks a worker for each request."""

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
from jaxcomm.engine.worker import boot
from jaxcomm.engine.worker.channel import Channel


def main(channel: Channel) -> None:
    serve(channel, ("numpy", "jax", "flax.linen", "optax"), "checks.programs.worker")


def serve(channel: Channel, libraries: tuple[str, ...], module: str) -> None:
    """Its workers run that module of jaxcomm."""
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
    """A request is one byte with the new worker's channel, log and stack descriptors."""
    child_ended, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    numbers: dict[int, int] = {}
    forked = 0
    while True:
        ready, _, _ = select.select([channel.socket, child_ended], [], [])
        if child_ended in ready:
            child_ended.recv(4096)
            _report_exits(channel, numbers)
        if channel.socket in ready:
            request, fds, _, _ = socket.recv_fds(channel.socket, 1, 3)
            if not request:
                return
            # A site customisation may have started threads or a backend, which no fork survives.
            safe_to_fork = len(os.listdir("/proc/self/task")) == 1
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                channel.close()
                _become_worker(module, fds, safe_to_fork)
            numbers[pid] = forked
            forked += 1
            for fd in fds:
                os.close(fd)


def _report_exits(channel: Channel, numbers: dict[int, int]) -> None:
    for pid in list(numbers):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)  # whatever the worker started
            channel.emit(Exited(numbers.pop(pid), os.waitstatus_to_exitcode(status)))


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
