"""jaxcomm verify."""

import argparse

from jaxcomm.cli import check, output

SUMMARY = "check that your own function gives the same values sharded as on one device"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cases",
        nargs="+",
        metavar="CASE.py",
        help="a file that defines fn, make_args, MESH, IN_SPECS and OUT_SPECS",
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
    import asyncio

    from jaxcomm.engine.watch import Watcher
    from jaxcomm.verification.run import case_ids, verify_cases

    options, paths = check.options_from(arguments), case_ids(arguments.cases)
    destination = output.Output(arguments, inputs=arguments.cases)
    return destination.produce(
        options.deadline,
        lambda cancellation, terminal: asyncio.run(
            verify_cases(paths, options, Watcher(options.timeout, cancellation, terminal))
        ),
    )
