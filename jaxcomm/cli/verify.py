"""jaxcomm verify."""

import argparse
import functools

from jaxcomm.cli import check, output, user_command
from jaxcomm.core.errors import UsageError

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
    if arguments.save is not None and not words:
        raise UsageError("--save needs a command after --")
    asked = user_command.options_from(arguments, arguments.cases, arguments.save)
    paths = {} if words else case_ids(arguments.cases)
    destination = output.Output(arguments, user_command.inputs(arguments, arguments.cases))
    if not words:
        return destination.produce(options, functools.partial(verify_cases, paths, options))
    command = Command(words, stdout=2 if destination.takes_stdout else 1)
    return destination.produce(options, functools.partial(verify_command, command, asked, options))
