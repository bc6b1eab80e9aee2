"""Private temporary folders that do not outlive jaxcomm, even if it is killed."""

import contextlib
import fcntl
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from jaxcomm.core.errors import UsageError

PREFIX = ".jaxcomm-scratch-"
_LOCKED = ".locked"
_REMOVAL_SECONDS = 60
_LONGEST_RUN_SECONDS = 30 * 86400
# Without a line, jaxcomm was killed, and the reapers need a moment to end those that write here.
_JANITOR = 'trap "" HUP INT TERM; read _ || sleep 0.5; chmod -R u+rwX -- "$1"; rm -rf -- "$1"'


@contextlib.contextmanager
def scratch_folder(parent: str | Path) -> Iterator[Path]:
    """Makes a folder, and removes those beside it that lost both their run and its janitor."""
    for stale in Path(parent).glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError), _locked(stale):
            if stale.lstat().st_uid == os.geteuid() and _is_from_here(stale / _LOCKED):
                _remove(_janitor(stale))
    try:
        folder = Path(os.path.realpath(tempfile.mkdtemp(prefix=PREFIX, dir=parent)))
    except OSError as error:
        raise UsageError(f"cannot make a folder in {str(parent)!r}: {error.strerror}") from None
    with contextlib.ExitStack() as stack:
        janitor = _janitor(folder)
        with contextlib.suppress(OSError):  # some network file systems have no locks
            stack.enter_context(_locked(folder))
            (folder / _LOCKED).write_text("\n".join(_this_host()))
        try:
            yield folder
        finally:
            _remove(janitor)


def _this_host() -> list[str]:
    return [os.uname().nodename, Path("/proc/sys/kernel/random/boot_id").read_text().strip()]


def _is_from_here(mark: Path) -> bool:
    """Tells whether the lock can be trusted, as another host's may not show on a shared disk."""
    is_old = time.time() - mark.stat().st_mtime > _LONGEST_RUN_SECONDS
    return is_old or not set(_this_host()).isdisjoint(mark.read_text().splitlines())


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _janitor(folder: Path) -> "subprocess.Popen[bytes]":
    """Starts a process that removes the folder once its standard input ends."""
    return subprocess.Popen(
        ["/bin/sh", "-c", _JANITOR, "sh", os.path.abspath(folder)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.pathsep.join([os.defpath, os.environ.get("PATH", "")])},
        start_new_session=True,
    )


def _remove(janitor: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        janitor.communicate(b"\n", _REMOVAL_SECONDS)
