"""An output replaces only what jaxcomm wrote in the same format, and never a possible input.

In `explain --html job.log.*`, the shell hands the first log to the option.
"""

import os
import re
from collections.abc import Callable, Iterable

from jaxcomm.cli import files
from jaxcomm.core.errors import UsageError
from jaxcomm.core.report import Report

# How each output starts and ends. A job's log may hold one, with more after it.
_OUTPUTS = {
    "json": rb'\{\n  "format": \d+,\n  "checks": .*\n\}',  # of --list
    "html": rb"<!doctype html>.*<title>jaxcomm .*</html>",
    "junitxml": rb'<testsuites .*name="jaxcomm .*</testsuites>',
    "prometheus": rb"(?=(# HELP |# TYPE )?jaxcomm_)(.*\n)?jaxcomm_[^\n]*",
}
_END_BYTES = 4096


def is_output(path: str, option: str) -> bool:
    """Tells whether a file holds what this option writes."""
    if files.is_stream(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(len(start), os.path.getsize(path) - _END_BYTES))
        ends = (start + file.read()).strip()
    return bool(re.fullmatch(_OUTPUTS[option], ends, re.S) or (option == "json" and _report(path)))


def require_replaceable(path: str, option: str, inputs: Iterable[str] = ()) -> None:
    if not os.path.isfile(path) or files.is_stream(path) or is_output(path, option):
        return
    # mktemp leaves an empty file, but so does a node that has crashed among those that have not.
    if os.path.getsize(path) or _unnumbered(path) in map(_unnumbered, inputs):
        raise _refusal(path, f"it is no output of --{option}, and may be an input")


def spare_report(path: str | None, could_be_an_input: Callable[[Report], bool]) -> None:
    """The commands that read reports write the same kind of file with --json."""
    if path and path != "-" and (old := _report(path)) and could_be_an_input(old):
        raise _refusal(path, "it holds a report that could be an input")


def _refusal(path: str, reason: str) -> UsageError:
    return files.unwritable(path, f"{reason}; choose another name, or remove the file")


def _report(path: str) -> Report | None:
    from jaxcomm.reports.saved import read_report

    try:
        return None if files.is_stream(path) else read_report(path)
    except UsageError:
        return None


def _unnumbered(path: str) -> str:
    return re.sub(r"\d+", "", os.path.abspath(path))
