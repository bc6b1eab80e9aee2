"""Ensures that no process outlives the supervisor: reaper.py [--attached=FD] COMMAND...

It runs the command and adopts all its descendants. When the command ends, or when standard input
closes because the supervisor is gone, it kills them all. It runs with `python -I -S` and only
the standard library, so a broken environment cannot stop it. It passes SIGUSR2 on to the
command, and signals no process that the kernel does not vouch for as its own child.

An attached command reads the descriptor FD, and stays in the supervisor's process group. Its
signals are then its own affair, and the reaper ignores them.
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
# A process that is stuck in a driver cannot be killed; the reaper must not wait with it for ever.
_GIVE_UP_SECONDS = 30
_prctl = ctypes.CDLL(None).prctl


def main(command: list[str]) -> int:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT, 0, 0, 0)  # in case the reaper itself was stopped
    signalled, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    stdin = int(command.pop(0).partition("=")[2]) if command[0].startswith("--attached=") else None
    others = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2)
    for number in (signal.SIGCHLD, *(others if stdin is None else ())):
        signal.signal(number, lambda *_: None)
    child = _spawn(command, stdin)
    if stdin is not None:
        os.setpgid(0, 0)  # so that it outlives a kill of the whole group
        for number in (*others, signal.SIGQUIT, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)
    # The command alone may hold its channel, or the supervisor would not see it close.
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd not in (signalled, wake):
            with contextlib.suppress(OSError):
                os.close(fd)
    status = _wait(child, signalled)
    _kill_descendants()
    return 128 - status if status < 0 else status


def _spawn(command: list[str], stdin: int | None) -> int:
    child = os.fork()
    if child == 0:
        try:
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
            if stdin is None:
                os.setpgid(0, 0)
                stdin = os.open(os.devnull, os.O_RDONLY)
            os.dup2(stdin, 0)
            os.close(stdin)
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it
            os.execv(command[0], command)
        finally:
            os._exit(127)
    return child


def _wait(child: int, signalled: int) -> int:
    while signalled in select.select([0, signalled], [], [])[0]:
        received = set(os.read(signalled, 4096))
        if received - {signal.SIGCHLD, signal.SIGUSR2}:
            break
        if signal.SIGUSR2 in received:  # it asks for the stack, even of a stopped process
            os.kill(child, signal.SIGUSR2)
            os.kill(child, signal.SIGCONT)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return os.waitstatus_to_exitcode(ended[1])
    return -signal.SIGTERM


def _kill_descendants() -> None:
    """Kills children in rounds, as the children of each then become the reaper's."""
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
    """Returns the children's ids in this PID namespace. /proc may belong to an outer one."""
    own_ids = _status("self").get(b"NSpid") or [b"%d" % os.getpid()]
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        if (status := _status(name)).get(b"PPid") == own_ids[:1]:
            with contextlib.suppress(OSError, IndexError):
                pid = int(status.get(b"NSpid", [name.encode()])[len(own_ids) - 1])
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # fails for others
                found.append(pid)
    return found


def _status(name: str) -> dict[bytes, list[bytes]]:
    with contextlib.suppress(OSError), open(f"/proc/{name}/status", "rb") as file:
        return {key: rest.split() for key, _, rest in (line.partition(b":") for line in file)}
    return {}


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
