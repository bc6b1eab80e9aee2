"""Writes each report file whole or not at all. A stream is written to, and never replaced.

An output replaces only what jaxcomm wrote in the same format, and never a possible input: in
`explain --html job.log.*`, the shell hands the first log to the option.
"""

import contextlib
import errno
import fcntl
import os
import re
import select
import stat
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from jaxcomm.core.errors import UsageError
from jaxcomm.core.report import Report

_DESCRIPTOR = re.compile(r"(?P<process>/proc/\d+)(?:/task/\d+)?/fd/(?P<number>\d{1,9})")
_MOST_LINKS = 40
_READER_SECONDS, _STALL_SECONDS = 2.0, 10.0
# How each output starts and ends. The end matters: a job's log may start with such an output.
_OUTPUTS = {
    "json": rb'\{\n  "format": \d+,\n  "checks": .*\n\}',  # of --list
    "html": rb"<!doctype html>.*<title>jaxcomm .*</html>",
    "junitxml": rb'<testsuites .*name="jaxcomm .*</testsuites>',
    "markdown": rb"### jaxcomm .*<!-- jaxcomm \w+ -->",
    "prometheus": rb"(?=(# HELP |# TYPE )?jaxcomm_)(.*\n)?jaxcomm_[^\n]*",
}
_END_BYTES = 4096


def unwritable(path: str, reason: str | None) -> UsageError:
    return UsageError(f"cannot write the report to {path!r}: {reason}")


def identity(path: str) -> object:
    """Returns a key that is equal for all names of one file, even if it does not exist yet."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def descriptor(path: str) -> int | None:
    """Returns this process's descriptor for the path, as for /dev/stdout or after `>>path`."""
    if named := _through_proc(path):
        is_own = named["process"] == os.path.realpath("/proc/self")
        return int(named["number"]) if is_own else None
    for number in (1, 2) if os.path.isfile(path) else ():
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(number), os.stat(path)):
                return number
    return None


def _through_proc(path: str) -> re.Match[str] | None:
    """Follows symlinks only as far as a /proc/PID/fd/N entry; realpath would go past it."""
    for _ in range(_MOST_LINKS):
        folder = os.path.realpath(os.path.dirname(path))
        path = os.path.join(folder, os.path.basename(path))
        if (named := _DESCRIPTOR.fullmatch(path)) or not os.path.islink(path):
            return named
        path = os.path.join(folder, os.readlink(path))
    return None


def is_stream(path: str) -> bool:
    special = os.path.exists(path) and not os.path.isfile(path)
    return special or bool(_through_proc(path)) or descriptor(path) is not None


def require_writable(path: str) -> None:
    if not os.path.basename(path) or os.path.isdir(path):
        raise unwritable(path, "it names a folder, not a file")
    try:
        if (number := descriptor(path)) is not None:
            if fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                raise unwritable(path, "it is open for reading only")
            return
        try:
            if stat.S_ISBLK(os.stat(path).st_mode):
                raise unwritable(path, "it is a disk")
            if not os.access(path, os.W_OK):
                raise unwritable(path, "Permission denied")
        except FileNotFoundError:
            tempfile.NamedTemporaryFile(dir=Path(path).resolve().parent, prefix=".jaxcomm").close()
    except OSError as error:
        raise unwritable(path, error.strerror) from None


def save(path: str, text: str) -> None:
    data = text.encode()
    if (number := descriptor(path)) is not None:
        _send(number, data)  # reopening it would lose the shell's position in the file
    elif is_stream(path):
        with open(_open_stream(path), "wb") as stream:
            _send(stream.fileno(), data)
    else:
        try:
            _replace(Path(path).resolve(), data)
        except OSError as error:
            # A mount point such as /dev/termination-log, or a file in a folder that is read-only.
            if error.errno not in (errno.EBUSY, errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            Path(path).write_bytes(data)


def _open_stream(path: str) -> int:
    give_up = time.monotonic() + _READER_SECONDS
    while True:
        try:
            # Without O_NONBLOCK, opening a pipe that nobody reads would wait for ever.
            return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError as error:
            if error.errno != errno.ENXIO or not Path(path).is_fifo():
                raise
            if time.monotonic() > give_up:
                raise OSError(errno.ENXIO, "nothing reads this pipe") from None
            time.sleep(0.02)


def _send(number: int, data: bytes) -> None:
    room, rest = select.poll(), memoryview(data)
    room.register(number, select.POLLOUT)
    while rest:
        if not room.poll(_STALL_SECONDS * 1000):
            raise OSError(errno.ETIMEDOUT, f"its reader took nothing for {_STALL_SECONDS:g} s")
        with contextlib.suppress(BlockingIOError):
            rest = rest[os.write(number, rest[: select.PIPE_BUF]) :]


def _replace(target: Path, data: bytes) -> None:
    draft = target.with_name(f".jaxcomm-{os.urandom(6).hex()}")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                os.fchmod(file.fileno(), target.stat().st_mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def is_output(path: str, option: str) -> bool:
    """Tells whether a file holds what this option writes."""
    if is_stream(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(len(start), os.path.getsize(path) - _END_BYTES))
        ends = (start + file.read()).strip()
    return bool(re.fullmatch(_OUTPUTS[option], ends, re.S) or (option == "json" and _report(path)))


def require_replaceable(path: str, option: str, inputs: Iterable[str] = ()) -> None:
    if not os.path.isfile(path) or is_stream(path) or is_output(path, option):
        return
    # An empty file may be from mktemp, or be a crashed node's log that is named like the inputs.
    if os.path.getsize(path) or _unnumbered(path) in map(_unnumbered, inputs):
        raise _refusal(path, f"it is not an output of --{option}, and may be an input")


def spare_report(path: str | None, could_be_an_input: Callable[[Report], bool]) -> None:
    """Refuses a --json path that holds a report which the user may have meant as an input."""
    if path and path != "-" and (old := _report(path)) and could_be_an_input(old):
        raise _refusal(path, "it holds a report that could be an input")


def _refusal(path: str, reason: str) -> UsageError:
    return unwritable(path, f"{reason}; choose another name, or remove the file")


def _report(path: str) -> Report | None:
    from jaxcomm.reports.saved import read_report

    try:
        return None if is_stream(path) else read_report(path)
    except UsageError:
        return None


def _unnumbered(path: str) -> str:
    return re.sub(r"\d+", "", os.path.abspath(path))
