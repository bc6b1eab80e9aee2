"""The jaxcomm command."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from absl import flags
from absl.flags import argparse_flags

import jaxcomm
from jaxcomm.cli import (
    bandwidth,
    bisect,
    check,
    compare,
    explain,
    inventory,
    no_report,
    report,
    sweep,
    verify,
)
from jaxcomm.cli.output import NotSaved
from jaxcomm.core.errors import UsageError
from jaxcomm.reports.render.terminal import write

_COMMANDS = {
    "check": check,
    "inventory": inventory,
    "bandwidth": bandwidth,
    "verify": verify,
    "sweep": sweep,
    "compare": compare,
    "bisect": bisect,
    "explain": explain,
    "report": report,
}
_NO_VERDICT = 2


class _Parser(argparse_flags.ArgumentParser):
    """Takes --flagfile, inherits no global flag, and refuses bad usage in one line."""

    def __init__(self, **settings: Any) -> None:
        settings.update(inherited_absl_flags=flags.FlagValues(), allow_abbrev=False)
        super().__init__(**settings)  # type: ignore[no-untyped-call]

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _parser() -> _Parser:
    parser = _Parser(
        prog="jaxcomm",
        description="Will a sharded JAX program compute the right numbers on this machine?",
        epilog="Exit status: 0 nothing failed, 1 something failed, 2 no verdict.",
    )
    parser.add_argument("--version", action="version", version=f"jaxcomm {jaxcomm.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in _COMMANDS.items():
        command.add_options(
            commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        return _run(words)
    except (Exception, KeyboardInterrupt) as error:
        # Python's own exit status for these is 1, which would read as a failed check.
        write(sys.stderr, no_report.message(error))
        if isinstance(error, NotSaved):
            return _NO_VERDICT
    with contextlib.suppress(UsageError, OSError, MemoryError):
        no_report.withdraw_metrics(next(filter(_COMMANDS.__contains__, words), "check"), words)
    return _NO_VERDICT


def _run(words: list[str]) -> int:
    try:
        arguments = _parser().parse_args(words)
    except (flags.Error, UnicodeError) as error:
        raise UsageError(f"--flagfile: {error}") from None
    if arguments.command is None:
        raise UsageError(f"name a command: {', '.join(_COMMANDS)}")
    arguments.words = words
    return int(_COMMANDS[arguments.command].run(arguments))
