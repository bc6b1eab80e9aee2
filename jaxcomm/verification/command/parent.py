"""The parent of the user's command: parent.py NEWS_FD COMMAND...

It shares a process group with the command and the supervisor. So a signal that it gets has
reached the command as well, and must not be passed on. It writes a line to NEWS_FD for its start,
for each signal and for the command's end, and it stays until the last descendant is gone.
It runs with `python -I -S`, and needs only the standard library.
"""

import contextlib
import ctypes
import os
import signal
import sys

PASSED_ON = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def main(news: int, command: list[str]) -> None:
    def tell(what: str, number: object) -> None:
        with contextlib.suppress(OSError):
            os.write(news, f"{what} {number}\n".encode())

    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.set_inheritable(news, False)
    if (child := os.fork()) == 0:
        try:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            os.execv(command[0], command)
        finally:
            os._exit(127)
    for number in PASSED_ON:
        signal.signal(number, lambda caught, _: tell("signal", caught))
    tell("command", child)
    tell("parent", os.readlink("/proc/self"))
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == child:
                tell("status", os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
