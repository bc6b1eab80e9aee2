"""jaxcomm bisect."""

import argparse
import os
import shutil
from pathlib import Path

from jaxcomm.cli import check, output
from jaxcomm.core.errors import UsageError
from jaxcomm.core.report import Report
from jaxcomm.engine.cancellation import Cancellation
from jaxcomm.reports.render.terminal import Terminal

SUMMARY = "find the first JAX release that gets a case wrong"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("case", metavar="CASE.py", help="a case file, as for verify")
    add("--good", required=True, metavar="V", help="a release on which the case is right")
    add("--bad", required=True, metavar="V", help="a release on which it is wrong")
    add(
        "--with",
        dest="packages",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="install this too, such as flax or 'jax[cuda12]'; may repeat",
    )
    add(
        "--python",
        metavar="PATH",
        help="the Python to use (default: this one, or another if a release needs it)",
    )
    add("--cache", metavar="DIR", help="where environments are kept (default: ~/.cache/jaxcomm)")
    check.add_device_options(parser, default="cpu")
    output.add_limits(parser, strict=False)
    output.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    import asyncio

    from packaging.version import InvalidVersion, Version

    from jaxcomm.bisection.releases import Releases, default_cache
    from jaxcomm.bisection.run import Bisector
    from jaxcomm.engine.watch import Watcher
    from jaxcomm.verification.run import case_ids

    try:
        good, bad = Version(arguments.good), Version(arguments.bad)
    except InvalidVersion as error:
        raise UsageError(f"--good and --bad take releases such as 0.6.2: {error}") from None
    if good == bad:
        raise UsageError("--good and --bad are the same release")
    python = arguments.python and shutil.which(arguments.python)
    if arguments.python and not python:
        raise UsageError(f"--python {arguments.python!r} is not a program")
    options, case = check.options_from(arguments, diagnose=False), case_ids([arguments.case])
    destination = output.Output(arguments, inputs=[arguments.case])
    cache = Path(os.path.abspath(arguments.cache or default_cache()))

    def work(cancellation: Cancellation, terminal: Terminal) -> Report:
        releases = Releases(cache, python, arguments.packages, lambda: cancellation.reason)
        bisector = Bisector(
            case, releases, options, Watcher(options.timeout, cancellation, terminal)
        )
        return asyncio.run(bisector.run(good, bad))

    return destination.produce(options.deadline, work)
