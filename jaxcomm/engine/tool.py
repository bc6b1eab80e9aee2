"""Runs other programs, such as srun or uv, so that nothing of them outlives the supervisor."""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

REAPER_SECONDS = 1.0  # to wait for a reaper's end


def reaped(command: Sequence[str]) -> list[str]:
    """The same command under a reaper, which needs a pipe for its standard input."""
    return [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py")), *command]


class Tool:
    """A running program. It is ended with all that it started."""

    def __init__(self, command: Sequence[str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._reaper = subprocess.Popen(
            reaped(command),
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    @property
    def status(self) -> int | None:
        return self._reaper.poll()

    def output(self) -> str:
        """The start of what it has written."""
        return os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace")

    def end(self) -> None:
        assert self._reaper.stdin is not None
        self._reaper.stdin.close()

    def close(self) -> None:
        self.end()
        self._log.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._reaper.wait(REAPER_SECONDS)


async def run_tool(
    command: Sequence[str], seconds: float, cancelled: Callable[[], object]
) -> tuple[int | None, str]:
    """Its exit status, or None if it had to be ended; and what it wrote."""
    give_up = time.monotonic() + seconds
    with contextlib.closing(Tool(command)) as tool:
        while tool.status is None and time.monotonic() < give_up and not cancelled():
            await asyncio.sleep(0.02)
        return tool.status, tool.output()
