"""What a process has been doing of late, as /proc shows it."""

import contextlib
import os
import time
from dataclasses import dataclass
from typing import Literal

# "loading" is reading files or filling memory, which a process that only spins does not do.
Activity = Literal["idle", "computing", "loading"]

SAMPLE_SECONDS = 0.5
_BUSY_SHARE = 0.05  # of one core; low, for overloaded machines
# In one sample. Threads that only wake each other stay below these.
_LEAST_BYTES, _LEAST_NEW_PAGES = 1024, 256


@dataclass(frozen=True)
class _Totals:
    """With those of finished children, such as ptxas."""

    ticks: int = 0  # in user mode and in the kernel
    new_pages: int = 0
    pages_read: int = 0
    bytes_read: int = 0


def stat_of(proc_id: str | None) -> list[bytes]:
    """The fields of proc_pid_stat(5) from the state on; none if the process is gone."""
    return _read(proc_id, "stat").rpartition(b")")[2].split()


class ActivityMeter:
    def __init__(self) -> None:
        self._sampled_at, self._totals = time.monotonic(), _Totals()
        self._activity: Activity = "idle"

    def read(self, proc_id: str | None) -> Activity:
        now = time.monotonic()
        if (elapsed := now - self._sampled_at) < SAMPLE_SECONDS:
            return self._activity
        stat, io = stat_of(proc_id), _read(proc_id, "io").split()
        counts = (sum(map(int, each)) for each in (stat[11:15], stat[7:9], stat[9:11], io[1:2]))
        old, new = self._totals, _Totals(*counts)
        share = (new.ticks - old.ticks) / os.sysconf("SC_CLK_TCK") / elapsed
        if (
            new.pages_read > old.pages_read
            or new.bytes_read - old.bytes_read >= _LEAST_BYTES
            or new.new_pages - old.new_pages >= _LEAST_NEW_PAGES
        ):
            self._activity = "loading"
        else:
            starved = stat[:1] == [b"R"]  # it wants a processor, be it given one or not
            self._activity = "computing" if share > _BUSY_SHARE or starved else "idle"
        self._sampled_at, self._totals = now, new
        return self._activity


def _read(proc_id: str | None, name: str) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{proc_id}/{name}", "rb") as file:
        return file.read()
    return b""
