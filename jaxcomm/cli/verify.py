"""jaxcomm verify."""

import argparse
import functools
import shlex
from dataclasses import replace
from typing import TYPE_CHECKING

from jaxcomm.cli import check, output, user_command
from jaxcomm.core.errors import UsageError

if TYPE_CHECKING:
    from jaxcomm.verification.against.run import Against

SUMMARY = "check that your own script or function gives the same values sharded as on one device"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cases",
        nargs="+",
        metavar="CASE.py",
        help="a file that defines fn, make_args, MESH, IN_SPECS and OUT_SPECS; "
        "or -- and a command, such as: -- python train.py",
    )
    user_command.add_options(parser)
    parser.add_argument(
        "--save", metavar="DIR", help="write each failing program of the command there, as a case"
    )
    parser.add_argument(
        "--overhead",
        type=float,
        metavar="PERCENT",
        help="the share of a long run that judging later calls may take (default: 2)",
    )
    parser.add_argument(
        "--against",
        metavar="'COMMAND'",
        help="also run this command, and compare the course of the parameters in both runs",
    )
    parser.add_argument(
        "--against-devices",
        type=int,
        metavar="N",
        help="likewise, with the same command on N devices",
    )
    check.add_device_options(parser)
    parser.add_argument(
        "--no-diagnose",
        dest="diagnose",
        action="store_false",
        help="after a failure, do not look for the card at fault or for a workaround",
    )
    output.add_limits(parser)
    output.add_options(parser, baseline=True)


def run(arguments: argparse.Namespace) -> int:
    from jaxcomm.verification.command.process import Command
    from jaxcomm.verification.command.run import verify_command
    from jaxcomm.verification.runner import case_ids, verify_cases

    options, words = check.options_from(arguments), arguments.user_command
    options = user_command.with_target(options, arguments)
    options = replace(options, keeps_values=bool(arguments.json or arguments.baseline))
    for name in ("save", "overhead", "against", "against_devices"):
        if getattr(arguments, name) is not None and not words:
            raise UsageError(f"--{name.replace('_', '-')} needs a command after --")
    against = _against(arguments)
    if arguments.overhead is not None and not 0 <= arguments.overhead <= 100:
        raise UsageError(f"--overhead must be from 0 to 100, not {arguments.overhead:g}")
    asked = user_command.options_from(arguments, arguments.cases, arguments.save)
    overhead = asked.overhead if arguments.overhead is None else arguments.overhead
    asked = replace(asked, overhead=overhead, against=against)
    paths = {} if words else case_ids(arguments.cases)
    destination = output.Output(arguments, user_command.inputs(arguments, arguments.cases))
    if not words:
        return destination.produce(options, functools.partial(verify_cases, paths, options))
    command = Command(words, stdout=2 if destination.takes_stdout else 1)
    return destination.produce(options, functools.partial(verify_command, command, asked, options))


def _against(arguments: argparse.Namespace) -> "Against | None":
    from jaxcomm.verification.against.run import Against

    text, devices = arguments.against, arguments.against_devices
    if devices is not None and devices < 1:
        raise UsageError(f"--against-devices must be 1 or more, not {devices}")
    try:
        words = shlex.split(text or "")
    except ValueError as error:
        raise UsageError(f"--against cannot be split into words: {error}") from None
    if text is not None and not words:
        raise UsageError("--against needs a command")
    return Against(words, devices) if words or devices else None
