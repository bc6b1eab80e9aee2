"""The user's case files or command, verified in one interpreter after another."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from jaxcomm.core.options import Options
from jaxcomm.core.redaction import rewritten
from jaxcomm.core.report import Progress, Report
from jaxcomm.core.text import some
from jaxcomm.engine.environment import Interpreter
from jaxcomm.engine.watch import Watcher
from jaxcomm.verification.command.process import Command
from jaxcomm.verification.command.run import CommandOptions, verify_command
from jaxcomm.verification.runner import CaseRunner, verify_cases
from jaxcomm.workspace.folder import Workspace, workspace

_PYTHON = re.compile(r"python[\d.]*")
_TIMED_STEPS = 12


class _Asides(Progress):
    """Shows none of a run's results, but passes on what the user must know at once."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def notice(self, text: str) -> None:
        self._progress.notice(text)


@dataclass(frozen=True)
class Workload:
    cases: dict[str, str] = field(default_factory=dict)  # paths by their ids
    command: Sequence[str] = ()
    asked: CommandOptions = field(default_factory=CommandOptions)

    @property
    def name(self) -> str:
        """The name omits the command's arguments, which may hold secrets."""
        names = map(os.path.basename, self.command or self.cases.values())
        if not self.command:
            return some(names, 2)
        first = next((name for name in names if not _PYTHON.fullmatch(name)), "")
        return first if first.endswith(".py") else "your code"

    async def verify(self, python: Interpreter, options: Options, watcher: Watcher) -> Report:
        """Verifies the workload in this interpreter and in a copy of the working folder."""
        with workspace() as space:
            report = await self._verify_in(space, python, options, watcher)
        return rewritten(report, space.outside)

    async def measure(self, python: Interpreter, options: Options, watcher: Watcher) -> Report:
        """Runs a few steps only for their times, with no judgement between them."""
        steps = min(self.asked.steps or _TIMED_STEPS, _TIMED_STEPS) if self.command else None
        options = replace(options, judges=False, diagnose=False, keeps_values=False)
        return await replace(self, asked=CommandOptions(steps)).verify(python, options, watcher)

    async def _verify_in(
        self, space: Workspace, python: Interpreter, options: Options, watcher: Watcher
    ) -> Report:
        if self.command:
            path = [os.path.dirname(python.path), os.environ.get("PATH", os.defpath)]
            python = python.changed({"PATH": os.pathsep.join(path)})
        within = space.for_(python)
        watcher = replace(watcher, progress=_Asides(watcher.progress))
        if not self.command:
            cases = {id_: space.inside(path) for id_, path in self.cases.items()}
            runner = CaseRunner(options, watcher, within)
            return await verify_cases(cases, options, watcher, runner)
        words = self._run_by(python)
        command = Command(
            words, within.environment(), is_quiet=True, python=python, workspace=space
        )
        return await verify_command(command, self.asked, options, watcher)

    def _run_by(self, python: Interpreter) -> Sequence[str]:
        """Rewrites a python, pytest or .py command to use `python`. Others must find it on PATH."""
        first, *rest = self.command
        if _PYTHON.fullmatch(os.path.basename(first)):
            return [python.path, *rest]
        if os.path.basename(first) == "pytest":
            return [python.path, "-m", "pytest", *rest]
        return [python.path, first, *rest] if first.endswith(".py") else self.command
