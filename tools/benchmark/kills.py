"""Kills the supervisor, or the user's script, at random moments, and looks at what is left."""

import contextlib
import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from tools.benchmark.costs import ROOT
from tools.benchmark.sandbox import Sandbox

_KILLS = 15
_SCRIPT = str(ROOT / "tests/samples/scripts/train.py")
_SIDES = (f"--old={sys.executable}", f"--new={sys.executable}", "--cases=0")
_COMMANDS = {
    "verify --": ("verify", "--devices=2", "--", sys.executable, _SCRIPT),
    "gate": ("gate", "--devices=2", *_SIDES, "--", "python", _SCRIPT),
    "burn": ("burn", "--devices=2", "3s"),
}
_LIMIT_SECONDS = 300


def measure() -> Iterator[Sequence[str]]:
    yield ("Command", "Killed", "Kills", "Processes left", "Damaged files", "Files left", "Passes")
    draw = random.Random(0)
    for name, command in _COMMANDS.items():
        started = time.monotonic()
        earlier: dict[str, bytes] = {}
        *_, passed = _run(command, None, _LIMIT_SECONDS, earlier)
        assert passed, f"{name} fails when it is left alone"
        seconds = time.monotonic() - started
        for victim in ("The supervisor", "A worker" if name == "burn" else "The script"):
            runs = [_run(command, victim, draw.uniform(0, seconds), earlier) for _ in range(_KILLS)]
            yield (f"`{name}`", victim, *(str(sum(each)) for each in zip(*runs, strict=True)))


def _run(
    command: Sequence[str], victim: str | None, moment: float, earlier: dict[str, bytes]
) -> tuple[int, ...]:
    """A run that has ended before its moment counts as no kill.

    The run with no victim leaves its reports in `earlier`, as jaxcomm replaces only its own.
    """
    with Sandbox() as sandbox:
        report, page = sandbox.folder / "report.json", sandbox.folder / "report.html"
        for name, data in earlier.items():
            (sandbox.folder / name).write_bytes(data)
        options = (command[0], "--platform=cpu", f"--json={report}", f"--html={page}")
        with sandbox.start([sys.executable, "-m", "jaxcomm", *options, *command[1:]]) as run:
            with contextlib.suppress(subprocess.TimeoutExpired):
                run.communicate(timeout=moment)
            killed = run.poll() is None and _kill(psutil.Process(run.pid), victim)
            run.communicate(timeout=_LIMIT_SECONDS)
        left = sandbox.processes_left()
        if not victim:
            earlier.update({path.name: path.read_bytes() for path in (report, page)})
        damaged = (not _is_whole(report)) + (not page.read_text().rstrip().endswith("</html>"))
        passed = run.returncode == 0 and (killed or not victim)
        return killed, left, damaged, sandbox.files_left() - 2, passed


def _kill(supervisor: psutil.Process, victim: str | None) -> bool:
    with contextlib.suppress(psutil.Error, IndexError):
        family = supervisor.children(recursive=True)
        if victim == "The script":
            family = [each for each in family if each.cmdline()[1:] == [_SCRIPT]]
        elif victim == "A worker":  # only JAX's backend starts threads
            family = [each for each in family if each.num_threads() > 1]
        (supervisor if victim == "The supervisor" else family[0]).kill()
        return True
    return False


def _is_whole(report: Path) -> bool:
    with contextlib.suppress(ValueError):
        return "verdict" in json.loads(report.read_text())
    return False
