"""Tells an earlier output, which may be replaced, from what may have been meant as an input.

In `explain --html job.log.*`, the shell hands the first log to the option.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxcomm.cli import files
from jaxcomm.core.errors import UsageError
from jaxcomm.core.report import Report

_SUFFIXES = {"json": ".json", "html": ".html", "junitxml": ".xml", "prometheus": ".prom"}
# How each output starts and ends. A job's log may hold one, with more after it.
_OUTPUTS = {
    "json": rb'\{\n  "format": \d+,\n  "checks": .*\n\}',
    "html": rb"<!doctype html>.*<title>jaxcomm .*</html>",
    "junitxml": rb'<testsuites .*name="jaxcomm .*</testsuites>',
    "prometheus": rb"(?=(# HELP |# TYPE )?jaxcomm_)(.*\n)?jaxcomm_[^\n]*",
}
_END_BYTES = 4096
_LOG_OR_CASE = re.compile(r"\.(log|out|err|py)\b")
# Their inputs may have any name.
_READ_ANY_FILE = ("explain", "inventory")


@dataclass(frozen=True)
class CommandLine:
    command: str
    words: Sequence[str]
    inputs: Sequence[str]

    def leads_the_inputs(self, path: str) -> bool:
        """Only there can it be a glob's first match, which `--json=FILE` never is."""
        later = self.words[self.words.index(path) :] if path in self.words else ()
        return not set(self.inputs).isdisjoint(later)

    def numbers_alike(self, path: str) -> bool:
        """Whether it differs from an input only in digits, as n1.json does from n2.json."""
        return _unnumbered(path) in map(_unnumbered, self.inputs)


def refusal(path: str, option: str) -> UsageError:
    advice = f"give --{option} a name of its own, or remove the file"
    return files.unwritable(path, f"it looks like one of the inputs; {advice}")


def is_output(path: str, option: str) -> bool:
    """Whether it is a file that holds what this option writes. For --json: a list of checks."""
    if files.is_stream(path):
        return False
    try:
        with open(path, "rb") as file:
            start = file.read(_END_BYTES)
            file.seek(max(len(start), os.path.getsize(path) - _END_BYTES))
            return bool(re.fullmatch(_OUTPUTS[option], (start + file.read()).strip(), re.S))
    except OSError:
        return False


def may_be_an_input(path: str, option: str, line: CommandLine) -> bool:
    if not os.path.isfile(path) or files.is_stream(path) or is_output(path, option):
        return False
    leads, numbered_alike = line.leads_the_inputs(path), line.numbers_alike(path)
    if old := _report_in(path):
        # For jaxcomm report, `loses_a_report` decides once the new report is known.
        comparable = line.command == "compare" and old.command != "compare"
        return option != "json" or (comparable and (leads or numbered_alike))
    if not os.path.getsize(path):  # as mktemp leaves it, but also a node that has crashed
        return leads and numbered_alike
    suffix, reads_any = Path(path).suffix, bool(line.inputs) and line.command in _READ_ANY_FILE
    among_inputs = any(
        (suffix and suffix == Path(each).suffix) or _is_inside(path, each) for each in line.inputs
    )
    if suffix != _SUFFIXES[option]:
        named_so = _LOG_OR_CASE.search(os.path.basename(path))
        return leads or reads_any or among_inputs or numbered_alike or bool(named_so)
    if leads and reads_any and option == "json":  # a log may be lines of JSON
        return True
    return among_inputs and (leads or reads_any or numbered_alike)


def loses_a_report(path: str, new: Report, inputs: Sequence[Report], line: CommandLine) -> bool:
    """For jaxcomm report, whose --json writes the same kind of file as it reads."""
    old, leads = _report_in(path), line.leads_the_inputs(path)
    if old is None or old == new or old in inputs:
        return False
    if _is_merged(old):
        # Among merged inputs it is one more of them, unless it is the last merge of these.
        same = {node.name for node in old.nodes}.intersection(node.name for node in new.nodes)
        return leads and any(map(_is_merged, inputs)) and not (same and len(inputs) > 1)
    return leads or line.numbers_alike(path) or old.hostname != new.hostname or len(inputs) > 1


def _report_in(path: str) -> Report | None:
    from jaxcomm.reports.saved import read_report

    try:
        return None if path == "-" or files.is_stream(path) else read_report(path)
    except UsageError:
        return None


def _is_merged(report: Report) -> bool:
    """A cluster's report has nodes too, but was made by a run on some host."""
    return bool(report.nodes) and not report.hostname


def _unnumbered(path: str) -> str:
    return re.sub(r"\d+", "", os.path.abspath(path))


def _is_inside(path: str, folder: str) -> bool:
    return Path(folder).resolve() in Path(path).resolve().parents
