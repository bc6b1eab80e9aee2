"""The commands, and the parser of their options."""

import argparse
from typing import Any, NoReturn

import jaxcomm
from jaxcomm.cli import (
    bandwidth,
    bisect,
    burn,
    check,
    compare,
    explain,
    flagfiles,
    gate,
    inventory,
    report,
    sweep,
    user_command,
    verify,
)
from jaxcomm.core.errors import UsageError
from jaxcomm.core.redaction import remember_secrets_of

COMMANDS = {
    "check": check,
    "inventory": inventory,
    "burn": burn,
    "bandwidth": bandwidth,
    "verify": verify,
    "gate": gate,
    "sweep": sweep,
    "compare": compare,
    "bisect": bisect,
    "explain": explain,
    "report": report,
}


class _Parser(argparse.ArgumentParser):
    """A parser that takes no abbreviations, and raises UsageError."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def make_parser() -> _Parser:
    parser = _Parser(
        prog="jaxcomm",
        description="Will a sharded JAX program compute the right numbers on this machine?",
        epilog="Exit status: 0 proved right, 1 something is wrong, 2 no verdict.",
    )
    parser.add_argument("--version", action="version", version=f"jaxcomm {jaxcomm.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in COMMANDS.items():
        own = commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY)
        command.add_options(own)
        own.add_argument("--flagfile", metavar="FILE", help="read more options from this file")
    return parser


def run(words: list[str]) -> int:
    words, command = user_command.split(words)
    remember_secrets_of([*words, *command[1:]])
    own = flagfiles.expanded(words)
    remember_secrets_of(own)
    arguments = make_parser().parse_args(own)
    if arguments.command is None:
        raise UsageError(f"name a command: {', '.join(COMMANDS)}")
    arguments.words, arguments.user_command = words, command
    return int(COMMANDS[arguments.command].run(arguments))
