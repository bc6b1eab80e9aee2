"""jaxcomm compare."""

import argparse

from jaxcomm.cli import files, output
from jaxcomm.core.redaction import redacted

SUMMARY = "show what an upgrade or another node changed, from two saved reports"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD.json", help="a report of check, verify or sweep")
    parser.add_argument("new", metavar="NEW.json", help="a report of the same command")
    parser.add_argument(
        "--strict",
        action="store_true",
        help="also exit 1 if a result got slower or needs more memory",
    )
    output.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from jaxcomm.reports.compare import compare
    from jaxcomm.reports.saved import read_report

    destination = output.Output(arguments, inputs=[arguments.old, arguments.new])
    old, new = read_report(arguments.old), read_report(arguments.new)
    files.spare_report(arguments.json, lambda found: found.command != "compare")
    report = compare(old, new, arguments.strict, arguments.allow)
    return destination.conclude(redacted(report))
