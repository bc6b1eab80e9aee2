"""Connects a process of the user's command to the supervisor."""

import atexit
import contextlib
import functools
import gc
import itertools
import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import jax

from jaxcomm.core import codec, wire
from jaxcomm.core.events import Started
from jaxcomm.core.wire import FromWorker
from jaxcomm.device import backend
from jaxcomm.engine import environment
from jaxcomm.verification.events import (
    OUR_THREADS,
    ImportedJax,
    Observe,
    ProgramCall,
    Pulse,
    Whereabouts,
)

_PULSE_SECONDS, _LAST_PULSE_SECONDS = 0.25, 2
_FRAMES_TOLD = 8


def observe() -> None:
    """Announces this process and then installs the hooks, so the self-test runs if they fail."""
    if text := os.environ.get(Observe.VARIABLE):
        settings = codec.decode(Observe, json.loads(text))
        with contextlib.suppress(OSError):
            imported = ImportedJax(sys.executable, sys.prefix, environment.of_this_process())
            _Connection(settings.socket).send(imported)
        from jaxcomm.verification.programs.live import hooks

        hooks.install(_Link(settings).observer)


class _Link:
    """Sends events over one connection per thread. Without a supervisor, nothing is watched."""

    def __init__(self, settings: Observe) -> None:
        from jaxcomm.verification.programs.live.observer import Observer

        self._address, self._threads = settings.socket, threading.local()
        self._has_begun, self._in_jax = False, threading.Lock()
        self.observer = Observer(settings, self._emit, supervised=True)
        os.register_at_fork(after_in_child=self._after_fork)

    def _emit(self, event: FromWorker) -> None:
        if isinstance(event, ProgramCall) and event.is_real and not self._has_begun:
            self._has_begun, self._place = True, (jax.process_index(), jax.process_count())
            found, chosen = backend.describe(), getattr(jax.config, "jax_platforms", None)
            self._send(
                replace(found, cpu_setting="jax_platforms=cpu") if chosen == "cpu" else found
            )
            # Python aborts if it ends while a daemon thread is in JAX's C++.
            atexit.register(self._in_jax.acquire, timeout=_LAST_PULSE_SECONDS)
            atexit.register(self._finish)
            os._exit = functools.partial(self._exit_at_once, os._exit)
            threading.Thread(target=self._beat, name=OUR_THREADS, daemon=True).start()
        self._send(event)

    def _exit_at_once(self, exit_: Callable[[int], NoReturn], status: int) -> NoReturn:
        """os._exit skips atexit, and a child of multiprocessing always ends by it."""
        try:
            if not status:
                self._finish()
        finally:
            exit_(status)

    def _finish(self) -> None:
        if not self.observer.is_off:
            self.observer.finish()

    def _send(self, event: FromWorker) -> None:
        if self.observer.is_off:
            return
        try:
            if not hasattr(self._threads, "connection"):
                self._threads.connection = _Connection(self._address)
            self._threads.connection.send(event)
        except OSError:
            self.observer.is_off = True

    def _beat(self) -> None:
        observer, calls, told = self.observer, 0, None
        while not observer.is_off:
            time.sleep(_PULSE_SECONDS)
            name = ""
            if self._in_jax.acquire(blocking=False):
                name = self._still_running()
                observer.release()
                self._in_jax.release()
            self._send(Pulse(observer.calls, name))
            if observer.calls == calls and (now := self._whereabouts(bool(name))) != told:
                self._send(told := now)
            calls = observer.calls

    def _whereabouts(self, waits: bool) -> Whereabouts:
        return Whereabouts(*self._place, dict(self.observer.begun), waits, main_thread_stack())

    def _still_running(self) -> str:
        running = self.observer.running
        if running and _is_ready(running[1]) and self.observer.running is running:
            running = self.observer.running = None  # its result may be freed now
        return running[0] if running else ""

    def _after_fork(self) -> None:
        """Stops watching in a forked child if JAX has started, as JAX does not work there."""
        self.observer.is_off |= self._has_begun
        self._threads = threading.local()


class _Connection:
    def __init__(self, address: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)  # the supervisor's deadlines apply, not the user's default
        self._socket.connect(f"\0{address}")
        self.send(Started(os.path.basename(os.path.realpath("/proc/self"))))

    def send(self, event: FromWorker) -> None:
        self._socket.sendall(wire.dump(event), socket.MSG_NOSIGNAL)

    def __del__(self) -> None:
        self._socket.close()


def main_thread_stack() -> tuple[str, ...]:
    """Returns the user's innermost frames in the main thread, which may be running."""
    # In Python 3.11, a collection that starts while another thread's frame is fetched lets that
    # thread go on, and the frame is then read from freed memory.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        innermost = sys._current_frames().get(threading.main_thread().ident or 0)
        frames = (
            f'File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
            for frame, line in (traceback.walk_stack(innermost) if innermost else ())
            if not frame.f_globals.get("__name__", "").startswith(("jaxcomm", "jax."))
        )
        return tuple(itertools.islice(frames, _FRAMES_TOLD))
    finally:
        if was_collecting:
            gc.enable()


def _is_ready(result: Any) -> bool:
    """Returns whether a result is ready. None stands for a call that has not returned."""
    with contextlib.suppress(
        AttributeError, RuntimeError
    ):  # the leaf is not an array, or its computation failed
        first = jax.tree.leaves(result)[:1]
        return result is not None and all(x.is_deleted() or x.is_ready() for x in first)
    return True
