"""What a command says and leaves behind when it ends without a report."""

import argparse
import contextlib
import errno
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Sequence

from absl import flags

from jaxcomm.cli import files, overwriting
from jaxcomm.core import conclusion
from jaxcomm.core.errors import UsageError
from jaxcomm.core.machine import Machine
from jaxcomm.core.redaction import redact
from jaxcomm.core.text import printable
from jaxcomm.reports.render import prometheus

_NO_MEMORY = "out of memory; free some, or raise the limit (ulimit -v)"
_NO_PROCESSES = "cannot start another process or thread; raise the limit (ulimit -u)"
_SHORTAGES = {
    errno.EMFILE: "out of file descriptors; raise the limit on open files (ulimit -n)",
    errno.ENFILE: "the system is out of file descriptors (sysctl fs.file-max)",
    errno.ENOMEM: _NO_MEMORY,
    errno.EAGAIN: _NO_PROCESSES,
    errno.ENOSPC: "no space is left on a disk; see the temporary folder (TMPDIR)",
}
# The loader of libraries, and Python's threads, give no error number.
_IN_WORDS = {
    "Too many open files": _SHORTAGES[errno.EMFILE],
    "failed to map segment|[Cc]annot allocate memory": _NO_MEMORY,
    "can't start new thread": _NO_PROCESSES,
}


def message(error: BaseException) -> str:
    """One line, unless it is a bug."""
    if isinstance(error, UsageError):
        return f"jaxcomm: {printable(redact(str(error)))}\n"
    if isinstance(error, KeyboardInterrupt):
        return "jaxcomm: interrupted\n"
    if shortage := _shortage(error):
        # What was left half made would complain as Python clears it away.
        sys.unraisablehook = lambda _: None
        warnings.simplefilter("ignore")
        logging.disable()
        return f"jaxcomm: {shortage}\n"
    frames = "".join(traceback.format_exception(error))
    return f"{redact(frames)}jaxcomm: this is a bug in jaxcomm\n"


def _shortage(error: BaseException | None) -> str | None:
    """The clean-up after a shortage may raise an error of its own."""
    while error:
        if isinstance(error, MemoryError):
            return _NO_MEMORY
        if isinstance(error, OSError) and error.errno in _SHORTAGES:
            return _SHORTAGES[error.errno]
        for words, shortage in _IN_WORDS.items():
            if re.search(words, str(error)):
                return shortage
        error = error.__context__
    return None


def withdraw_metrics(command: str, words: Sequence[str]) -> None:
    """The exporter would go on serving the last run's `jaxcomm_ok 1`."""
    # The command's own parser gives up at the first bad word.
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--prometheus", nargs="?")
    with contextlib.suppress(flags.Error, UnicodeError):
        words = flags.FlagValues().read_flags_from_files(list(words), force_gnu=True)
    path = parser.parse_known_args(words)[0].prometheus
    if path and overwriting.is_output(path, "prometheus"):
        report = conclusion.build(conclusion.Invocation.now(command), Machine(), "error", "")
        files.require_writable(path)
        files.save(path, prometheus.render(report))
