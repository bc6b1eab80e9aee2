"""jaxcomm explain."""

import argparse
import time

from jaxcomm.cli import output
from jaxcomm.reports.render.terminal import Terminal

SUMMARY = "find the root cause in a failed job's log"

_GAPS_SHOWN = 10


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logs", nargs="+", metavar="LOG", help="a file or a folder; - is standard input"
    )
    output.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from jaxcomm.explain.root_cause import explain
    from jaxcomm.explain.scan import scan_files

    started, destination = time.monotonic(), output.Output(arguments, inputs=arguments.logs)
    clues, lengths, gaps = scan_files(arguments.logs)
    if len(gaps) > _GAPS_SHOWN:
        gaps[_GAPS_SHOWN:] = [f"And {len(gaps) - _GAPS_SHOWN:,} more files."]
    report = explain(clues, lengths, gaps, time.monotonic() - started)
    return destination.conclude(report, Terminal(destination.stream))
