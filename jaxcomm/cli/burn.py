"""jaxcomm burn."""

import argparse

from jaxcomm.cli import check, output
from jaxcomm.core import catalog

SUMMARY = "load every card at once for a given time, and check every result"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("burn", type=check.duration, metavar="DURATION", help="how long, such as 90s or 2h")
    add("--list", action="store_true", help="list the chosen checks and run nothing")
    check.add_run_options(parser)
    check.add_cluster_options(parser)
    output.add_limits(parser)
    output.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    options = check.options_from(arguments)
    offered = catalog.offered_by_burn(options.launcher)
    chosen = {each.id for each in catalog.select("quick", options.only, options.skip, offered)}
    # The other checks are judged under the matmul load, whose wrong results must be reported too.
    if any(each.id in chosen for each in catalog.BURN if each.id != catalog.BURN_MEMORY):
        chosen.add(catalog.BURN_PRODUCTS)
    return check.list_or_execute(arguments, options, [c for c in offered if c.id in chosen])
