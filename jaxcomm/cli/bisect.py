"""jaxcomm bisect."""

import argparse
import os
from pathlib import Path

from jaxcomm.cli import check, output, user_command
from jaxcomm.core.errors import UsageError
from jaxcomm.core.report import Report

SUMMARY = "find the first JAX release on which a case or a script goes wrong, changes or costs more"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("case", metavar="CASE.py", help="a case file, or -- and a command, as for verify")
    add("--good", required=True, metavar="V", help="a release on which the case is right")
    add("--bad", required=True, metavar="V", help="a release on which it is wrong")
    user_command.add_environment_options(parser)
    add("--cache", metavar="DIR", help="where environments are kept (default: ~/.cache/jaxcomm)")
    check.add_device_options(parser, default="cpu")
    output.add_limits(parser, strict=False)
    output.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from packaging.version import InvalidVersion, Version

    from jaxcomm.bisection.releases import Releases
    from jaxcomm.bisection.run import Bisector
    from jaxcomm.engine.watch import Watcher
    from jaxcomm.environments.uv import Uv, default_cache

    try:
        good, bad = Version(arguments.good), Version(arguments.bad)
    except InvalidVersion as error:
        raise UsageError(f"--good and --bad take releases such as 0.6.2: {error}") from None
    if good == bad:
        raise UsageError("--good and --bad are the same release")
    python = user_command.base_python(arguments)
    options = check.options_from(arguments, diagnose=False)
    options = user_command.for_two_releases(options, arguments)
    tried = user_command.workload_from(arguments, [arguments.case])
    packages = user_command.packages(arguments)
    destination = output.Output(arguments, user_command.inputs(arguments, [arguments.case]))
    cache = Path(os.path.abspath(arguments.cache or default_cache()))

    async def work(watcher: Watcher) -> Report:
        builder = Uv(python, lambda: watcher.cancellation.reason)
        releases = Releases(cache, builder, packages, bool(options.target))
        return await Bisector(tried, releases, options, watcher).run(good, bad)

    return destination.produce(options, work)
