"""The user's case files or command, verified in one interpreter after another."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxcomm.core.options import Options
from jaxcomm.core.report import Report
from jaxcomm.core.text import some
from jaxcomm.engine.environment import Interpreter
from jaxcomm.engine.watch import Watcher
from jaxcomm.verification.command.process import Command
from jaxcomm.verification.command.run import CommandOptions, verify_command
from jaxcomm.verification.runner import CaseRunner, verify_cases

_PYTHON = re.compile(r"python[\d.]*")


@dataclass(frozen=True)
class Workload:
    cases: dict[str, str] = field(default_factory=dict)  # paths by their ids
    command: Sequence[str] = ()
    asked: CommandOptions = field(default_factory=CommandOptions)

    @property
    def words(self) -> Sequence[str]:
        return self.command or list(self.cases.values())

    @property
    def name(self) -> str:
        """The name omits the command's arguments, which may hold secrets."""
        names = map(os.path.basename, self.command or self.cases.values())
        if not self.command:
            return some(names, 2)
        first = next((name for name in names if not _PYTHON.fullmatch(name)), "")
        return first if first.endswith(".py") else "your code"

    async def verify(self, python: Interpreter, options: Options, watcher: Watcher) -> Report:
        """Verifies the workload in this interpreter, without showing progress or output."""
        watcher = watcher.quiet
        if not self.command:
            runner = CaseRunner(options, watcher, python)
            return await verify_cases(self.cases, options, watcher, runner)
        path = os.pathsep.join([os.path.dirname(python.path), os.environ.get("PATH", os.defpath)])
        environment = python.changed({"PATH": path}).environment()
        command = Command(self._run_by(python), environment, is_quiet=True, python=python)
        return await verify_command(command, self.asked, options, watcher)

    def _run_by(self, python: Interpreter) -> Sequence[str]:
        """Rewrites a python, pytest or .py command to use `python`. Others must find it on PATH."""
        first, *rest = self.command
        if _PYTHON.fullmatch(os.path.basename(first)):
            return [python.path, *rest]
        if os.path.basename(first) == "pytest":
            return [python.path, "-m", "pytest", *rest]
        return [python.path, first, *rest] if first.endswith(".py") else self.command
