"""jaxcomm explain."""

import argparse
import time

from jaxcomm.cli import output

SUMMARY = "find the root cause in a failed job's log"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logs", nargs="+", metavar="LOG", help="a file, folder or archive; - is standard input"
    )
    output.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from jaxcomm.explain.reading import scan_files
    from jaxcomm.explain.report import explain

    started, destination = time.monotonic(), output.Output(arguments, inputs=arguments.logs)
    scan = scan_files(arguments.logs)
    report = explain(scan, time.monotonic() - started, tuple(arguments.allow))
    return destination.conclude(report)
