"""Starts external programs under a reaper, so that none of them outlives the supervisor."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

_REAPER = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py"))]
_REAPER_SECONDS = 1.0  # to wait for a reaper's end


class Reaped:
    """A running program that is ended along with all its descendants. `options` go to Popen."""

    def __init__(self, command: Sequence[str], reads: int | None = None, **options: Any) -> None:
        """A program that `reads` a descriptor shares the terminal, and gets its Ctrl-C."""
        reaper = _REAPER if reads is None else [*_REAPER, f"--attached={reads}"]
        self.reaper = subprocess.Popen(
            [*reaper, *command], stdin=subprocess.PIPE, start_new_session=reads is None, **options
        )

    @property
    def status(self) -> int | None:
        """Returns the exit status: None while the program runs, and negative for a signal."""
        code = self.reaper.poll()
        return 128 - code if code and 128 < code < 128 + signal.NSIG else code

    def end(self) -> None:
        assert self.reaper.stdin is not None
        self.reaper.stdin.close()
        self.reaper.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self.end()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.reaper.wait(_REAPER_SECONDS)


class Tool(Reaped):
    """A program such as srun or uv, whose output is kept in a temporary file."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__(command, stdout=self._log, stderr=self._log, **options)

    def output(self) -> str:
        """Returns the first MiB of the program's output."""
        return os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace")

    def close(self) -> None:
        super().close()
        self._log.close()


async def run_tool(
    command: Sequence[str], seconds: float, cancelled: Callable[[], object], **options: Any
) -> tuple[int | None, str]:
    """Runs a program, and returns its exit status (None if it had to be ended) and its output."""
    give_up = time.monotonic() + seconds
    with contextlib.closing(Tool(command, **options)) as tool:
        while tool.status is None and time.monotonic() < give_up and not cancelled():
            await asyncio.sleep(0.02)
        return tool.status, tool.output()
