"""Sees that no process outlives the supervisor: keeper.py COMMAND...

It runs the command and adopts all its descendants. When the command ends, or when standard input
closes because the supervisor is gone, it kills them all. It runs with `python -I -S` and only
the standard library, so a broken environment cannot stop it.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
import time

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# A process that is stuck in a driver cannot be killed; the keeper must not wait with it for ever.
_GIVE_UP_SECONDS = 30
_prctl = ctypes.CDLL(None).prctl


def main(command: list[str]) -> int:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT, 0, 0, 0)  # in case the keeper itself was stopped
    signalled, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    child = _spawn(command)
    # The command alone may hold its channel, or the supervisor would not see it close.
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd not in (signalled, wake):
            with contextlib.suppress(OSError):
                os.close(fd)
    status = _wait(child, signalled)
    _kill_descendants()
    return 128 - status if status < 0 else status


def _spawn(command: list[str]) -> int:
    child = os.fork()
    if child == 0:
        try:
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
            os.setpgid(0, 0)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.execv(command[0], command)
        finally:
            os._exit(127)
    return child


def _wait(child: int, signalled: int) -> int:
    while signalled in select.select([0, signalled], [], [])[0]:
        if set(os.read(signalled, 4096)) != {signal.SIGCHLD}:
            break
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return os.waitstatus_to_exitcode(ended[1])
    return -signal.SIGTERM


def _kill_descendants() -> None:
    """Each round kills the children, whose own children then become the keeper's."""
    give_up = time.monotonic() + _GIVE_UP_SECONDS
    while time.monotonic() < give_up:
        for pid in _children():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        time.sleep(0.005)


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
