"""Writes lines to a terminal, with live progress, or plainly to a pipe."""

import contextlib
import errno
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal, TextIO

from jaxcomm.core.catalog import family_of
from jaxcomm.core.events import Phase
from jaxcomm.core.node import Machine
from jaxcomm.core.redaction import redact, redacted
from jaxcomm.core.report import Progress, Report, Result
from jaxcomm.core.task import Task
from jaxcomm.core.text import printable
from jaxcomm.reports.render import bandwidth, burn, lines, plan

if TYPE_CHECKING:
    from rich.status import Status


_EXPERIMENTS = {"probe": "diagnosing", "cure": "looking for a cure"}
# A reader such as head, or a user who has closed the stream or the terminal, wants no more text.
_UNWANTED = (errno.EPIPE, errno.EBADF, errno.EIO)


def write(stream: TextIO | None, text: str) -> OSError | None:
    """Writes text in any encoding. An error is returned, so that the other outputs are not lost."""
    if stream is None:
        return OSError(errno.EBADF, "it is closed")
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())  # or Python's last flush fails again
        return error
    return None


class Terminal(Progress):
    """Prints a line for each family of checks as soon as it and those before it are complete."""

    def __init__(self, stream: TextIO | None, allows: bool = False) -> None:
        """Where the user `allows` some findings, a failed check is printed only at the end."""
        self._stream, self._allows = stream, allows
        self._unprinted: dict[str, dict[str, Result | None]] = {}
        self._announced: set[str] = set()
        self._finished = self._total = 0
        self.failure: OSError | None = None  # of a write
        self._status: Status | None = None
        if stream and stream.isatty() and os.environ.get("TERM") != "dumb":
            # Rich takes as long to import as the rest of the supervisor, so pipes do without.
            from rich.console import Console

            styles: Literal["auto"] | None = None if os.environ.get("NO_COLOR") else "auto"
            console = Console(file=stream, highlight=False, soft_wrap=True, color_system=styles)
            self._status = console.status("", spinner="line")

    def working(self, task: Task | None, phase: Phase) -> None:
        if task and task.purpose in _EXPERIMENTS and task.purpose not in self._announced:
            self._announced.add(task.purpose)
            self.show([[(f"  ...   {_EXPERIMENTS[task.purpose]}", "dim")]])
        if self._status:
            from rich.text import Text

            activity = f"{task.check}: {phase.name}" if task else phase.name
            if task and task.purpose in _EXPERIMENTS:
                activity = f"{_EXPERIMENTS[task.purpose]}, with {activity}"
            counter = f"[{self._finished}/{self._total}] " if self._total else ""
            room = max(self._status.console.width - 3, 1)
            self._status.update(Text(printable(redact(counter + activity))[:room], "dim"))
            self._status.start()

    def begin(
        self,
        machine: Machine,
        checks: Sequence[str],
        planted: Sequence[str] = (),
        nodes: Sequence[str] = (),
    ) -> None:
        self.show(lines.header(machine, list(map(redact, planted)), nodes))
        self._total = len(checks)
        for check in checks:
            self._unprinted.setdefault(family_of(check), {})[check] = None

    def notice(self, text: str) -> None:
        self.show([[(f"  ...   {redact(text)}", "dim")]])

    def found(self, cause: str, summary: str) -> None:
        self.show([[("  found ", "bold red"), (f"[{cause}] {redact(summary)}", "")]])

    def finished(self, result: Result) -> None:
        if self._allows and result.status in ("fail", "error"):
            return
        self._finished += 1
        self._unprinted[family_of(result.id)][result.id] = result
        for name, members in list(self._unprinted.items()):
            if not all(reversed(members.values())):
                break
            self.show([lines.family(name, list(filter(None, members.values())))])
            del self._unprinted[name]

    def tried(self, result: Result) -> None:
        self.show([lines.single(redacted(result))])

    def conclude(self, report: Report) -> None:
        self._allows = False
        for result in report.results:
            if self._unprinted.get(family_of(result.id), {}).get(result.id, result) is None:
                self.finished(result)
        self.show(lines.changes(report.changes) if report.changes else ())
        self.show(plan.unless_in_a_finding(report))
        self.show([*bandwidth.tables(report), *burn.table(report), *lines.conclusion(report)])

    def close(self) -> None:
        if self._status:
            with contextlib.suppress(OSError):
                self._status.stop()

    def show(self, shown: Iterable[lines.Line]) -> None:
        for line in shown:
            pieces = [(printable(text), style) for text, style in line]
            if self._status:
                from rich.text import Text

                with contextlib.suppress(OSError, UnicodeError):
                    self._status.console.print(Text.assemble(*pieces))
                    continue
            error = write(self._stream, "".join(text for text, _ in pieces) + "\n")
            if error and error.errno not in _UNWANTED:
                self.failure = self.failure or error
