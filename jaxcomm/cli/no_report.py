"""What a command says and leaves behind when it ends without a report."""

import argparse
import contextlib
import sys
import traceback
from collections.abc import Sequence

from jaxcomm.cli import files, flagfiles, user_command
from jaxcomm.cli.commands import COMMANDS
from jaxcomm.cli.output import NotSaved
from jaxcomm.core import conclusion
from jaxcomm.core.errors import UsageError
from jaxcomm.core.node import Machine
from jaxcomm.core.redaction import redact
from jaxcomm.core.text import printable
from jaxcomm.reports.render import prometheus
from jaxcomm.reports.render.terminal import write


def tell(error: BaseException) -> None:
    """Prints the error in one line, or with a traceback if it is a bug in jaxcomm."""
    if isinstance(error, UsageError):
        write(sys.stderr, f"jaxcomm: {printable(redact(str(error)))}\n")
    elif isinstance(error, KeyboardInterrupt):
        write(sys.stderr, "jaxcomm: interrupted\n")
    else:
        frames = redact("".join(traceback.format_exception(error)))
        write(sys.stderr, f"{frames}jaxcomm: this is a bug in jaxcomm\n")


def withdraw_metrics(error: BaseException, words: Sequence[str]) -> None:
    """Overwrites the last run's metrics, or the exporter would go on serving `jaxcomm_ok 1`."""
    if isinstance(error, NotSaved):  # the metrics are this run's
        return
    words = user_command.split(words)[0]
    # The command's own parser gives up at the first bad word.
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--prometheus", nargs="?")
    with contextlib.suppress(UsageError):
        words = flagfiles.expanded(words)
    path = parser.parse_known_args(words)[0].prometheus
    with contextlib.suppress(OSError, ValueError):
        if path and files.is_output(path, "prometheus"):
            command = next((word for word in words if word in COMMANDS), "check")
            report = conclusion.build(conclusion.Invocation.now(command), Machine())
            files.require_writable(path)
            files.save(path, prometheus.render(report))
