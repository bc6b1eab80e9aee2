"""Where a command's report goes. A bad path is refused before any work starts."""

import argparse
import contextlib
import importlib
import os
import stat
import sys
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import TYPE_CHECKING

from jaxcomm.cli import files, flagfiles
from jaxcomm.core.errors import UsageError
from jaxcomm.core.options import Options
from jaxcomm.core.report import Report
from jaxcomm.core.verdict import require_allowance
from jaxcomm.engine.cancellation import Cancellation, cancel_on_signals
from jaxcomm.reports.render.terminal import Terminal, write

if TYPE_CHECKING:
    from jaxcomm.engine.watch import Watcher

# For each option: what it writes, and the module of jaxcomm.reports.render that renders it.
_FORMATS = {
    "html": ("the report as a page", "html"),
    "junitxml": ("the results as JUnit XML", "junit"),
    "markdown": ("a short report in Markdown, for a pull request", "markdown"),
    "prometheus": ("a textfile for the node exporter", "prometheus"),
}


class NotSaved(UsageError):
    """The run has a report, but one of its outputs could not be written."""


def add_options(parser: argparse.ArgumentParser, baseline: bool = False) -> None:
    add = parser.add_argument_group("reports").add_argument
    add("--json", metavar="FILE", help="write the report as JSON; - is standard output")
    for option, (what, _) in _FORMATS.items():
        add(f"--{option}", metavar="FILE", help=f"write {what}")
    add(
        "--summary",
        action="store_true",
        help="print a one-line verdict on standard output, and all else on standard error",
    )
    add(
        "--allow",
        action="append",
        default=[],
        type=_allowance,
        metavar="CAUSE[:NAME[:AXIS]]",
        help="do not count findings of this cause, or only those of this function or check, and "
        "about this mesh axis; may repeat",
    )
    if baseline:
        add("--baseline", metavar="OLD.json", help="exit 1 only for a regression since that report")


def add_short_form(add: Callable[..., object], flag: str, cause: str) -> None:
    add(flag, action="append_const", dest="allow", const=cause, default=[], help=f"--allow {cause}")


def _allowance(text: str) -> str:
    try:
        require_allowance(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def add_limits(parser: argparse.ArgumentParser, strict: bool = True) -> None:
    add = parser.add_argument
    patience = f"seconds without progress that count as a hang (default: {Options.timeout:g})"
    add("--timeout", type=float, default=Options.timeout, metavar="S", help=patience)
    add("--deadline", type=float, metavar="S", help="end the whole run after this many seconds")
    if strict:
        add("--strict", action="store_true", help="exit 1 on warnings too")


class Output:
    """The files and streams that a command's report goes to. They are checked before the run."""

    def __init__(self, arguments: argparse.Namespace, inputs: Iterable[str | None] = ()) -> None:
        given = {option: getattr(arguments, option) for option in ("json", *_FORMATS)}
        given["summary"] = "-" if arguments.summary else None
        self._paths = {option: path for option, path in given.items() if path is not None}
        baseline, named = getattr(arguments, "baseline", None), [path for path in inputs if path]
        self._require_free(
            [*named, *filter(None, [baseline]), *flagfiles.paths_in(arguments.words)]
        )
        # With a report on standard output, human-readable text goes to standard error.
        self.takes_stdout = any(p == "-" or files.descriptor(p) == 1 for p in self._paths.values())
        stream = sys.stderr if self.takes_stdout else sys.stdout
        self.terminal = Terminal(stream, bool(arguments.allow))
        self._baseline: Report | None = None
        if baseline is not None:
            from jaxcomm.reports import compare
            from jaxcomm.reports.saved import read_report

            self._baseline = read_report(baseline)
            compare.require_baseline(self._baseline, arguments.command)

    def _require_free(self, inputs: Sequence[str]) -> None:
        read = ("/dev/stdin" if path == "-" else path for path in inputs)
        taken = dict.fromkeys(map(files.identity, filter(_holds_data, read)), "it is the input")
        for option, path in self._paths.items():
            place = "standard output" if path == "-" else files.identity(path)
            if place in taken and place != files.identity(os.devnull):
                raise files.unwritable(path, taken[place])
            if path != "-":
                files.require_writable(path)
                files.require_replaceable(path, option, inputs)
            taken[place] = f"--{option} goes there too"

    def produce(
        self, options: Options, work: Callable[["Watcher"], Coroutine[None, None, Report]]
    ) -> int:
        """Does a command's work until it ends or is cancelled, and concludes with its report."""
        import asyncio  # too slow to import for --help

        from jaxcomm.engine.watch import Watcher

        cancellation = Cancellation(options.deadline)
        watcher = Watcher(options.timeout, cancellation, self.terminal)
        with cancel_on_signals(cancellation):
            try:
                report = asyncio.run(work(watcher))
            finally:
                self.terminal.close()
            if self._baseline:
                from jaxcomm.reports import compare

                report = compare.against_baseline(self._baseline, report)
            return self.conclude(report, watcher.unsaved)

    def conclude(self, report: Report, unsaved: Sequence[str] = ()) -> int:
        """Shows the findings, saves every file that can be saved, and gives the exit status."""
        problems: list[object] = [*unsaved]
        try:
            for option in self._paths:
                try:
                    self.save(_rendered(report, option), option)
                except UsageError as error:
                    problems.append(error)
        finally:
            self.terminal.conclude(report)
        if problems:
            raise NotSaved(problems[0])
        self.require_shown()
        return report.exit_code

    def require_shown(self) -> None:
        if error := self.terminal.failure:
            raise NotSaved(f"cannot write the text of the report: {error.strerror}")

    def save(self, text: str, option: str = "json") -> None:
        if (path := self._paths.get(option)) == "-":
            if error := write(sys.stdout, text):
                raise UsageError(f"cannot write the report to standard output: {error.strerror}")
        elif path is not None:
            files.require_replaceable(path, option)  # the user's command may have made it since
            try:
                files.save(path, text)
            except OSError as problem:
                raise files.unwritable(path, problem.strerror) from None


def _holds_data(path: str) -> bool:
    """Returns False for a terminal or a socket, which may be both the input and the output."""
    with contextlib.suppress(OSError):
        return stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFCHR, stat.S_IFSOCK)
    return True


def _rendered(report: Report, option: str) -> str:
    if option == "json":
        return report.to_json()
    module = _FORMATS[option][1] if option in _FORMATS else option
    return str(importlib.import_module(f"jaxcomm.reports.render.{module}").render(report))
